"""Dropless mixture-of-experts training."""
