"""Training code that the detectors share: the loop, checkpoints, initialization, matching, losses and the holdout."""
