"""Replays a model's layers as CUDA graphs."""
