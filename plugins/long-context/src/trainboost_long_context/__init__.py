"""Activations within a memory budget."""
