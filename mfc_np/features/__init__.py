"""From an image to feature maps, for every detector: levels, training views, the projection and the disk cache."""
