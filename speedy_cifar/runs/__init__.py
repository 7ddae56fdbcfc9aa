"""Whole runs: `train`, pieces of one's own, records, checkpoints, scoring and prediction."""
