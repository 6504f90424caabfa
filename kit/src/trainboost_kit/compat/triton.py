"""Triton's private names."""

from triton._C.libtriton import native_specialize_impl

specialize = native_specialize_impl
"""`(backend, argument, is_const, by_value, by_alignment)` gives what selects a binary. The argument may be a tuple."""
