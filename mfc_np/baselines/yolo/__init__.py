"""The fifth generation: a grid predicts the boxes directly."""
