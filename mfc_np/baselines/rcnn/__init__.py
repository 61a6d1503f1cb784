"""The second generation: a CNN on each proposed box."""
