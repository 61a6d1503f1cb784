"""The third generation: a CNN on the whole image, and RoI pooling for each proposed box."""
