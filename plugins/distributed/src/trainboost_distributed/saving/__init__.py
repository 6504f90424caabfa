"""Checkpoints that any layout can resume, and the ordinary model at the end."""
