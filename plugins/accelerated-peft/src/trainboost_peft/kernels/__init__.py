"""Triton kernels and their launchers in packed.py, and a module with each format's decoder."""
