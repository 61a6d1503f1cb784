"""Modules that several baselines use: the base class, selective search, crops, SVMs and training examples."""
