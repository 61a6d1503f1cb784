"""Detection metrics: average precision, score thresholds and error analysis."""
