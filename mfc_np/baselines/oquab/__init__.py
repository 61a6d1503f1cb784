"""The weakly supervised baseline of the MultiFC paper. It is the only baseline that imports `multifc`."""
