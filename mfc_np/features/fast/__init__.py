"""Fast forms of the feature functions."""
