"""Triton kernels and their launchers. Each launcher has the signature of its reference in ops/.

Row indices are widened to 64 bits before they meet a stride, so offsets past 2^31 elements don't wrap.
"""
