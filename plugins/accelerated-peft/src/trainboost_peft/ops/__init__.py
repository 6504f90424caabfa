"""Quantised formats and their products, on tensors."""
