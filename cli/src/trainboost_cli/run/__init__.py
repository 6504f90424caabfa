"""Builds a trainer and runs it: the guard, the output folder, resuming and launching."""
