"""Scores models on rows of data, and compares them: for `evaluate`, and for `--metric` in training."""
