"""Triton kernels and their launchers. Each launcher has the signature of its reference in ops/."""
