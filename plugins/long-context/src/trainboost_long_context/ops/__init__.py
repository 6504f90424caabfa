"""Recomputing, tiling and offloading, on tensors."""
