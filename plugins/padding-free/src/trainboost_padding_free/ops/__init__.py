"""Attention within documents, on each kind of device."""
