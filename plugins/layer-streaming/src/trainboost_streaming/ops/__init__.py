"""Tensors whose values stay on disk, and the operations that read them."""
