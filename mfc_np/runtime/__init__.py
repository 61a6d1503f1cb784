"""Threads, GPU batches, a Dask cluster, files, resource limits, logging, progress bars and validation."""
