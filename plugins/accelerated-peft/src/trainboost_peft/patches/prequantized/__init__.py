"""Weights that are kept as their publisher quantised them."""
