"""Correctness and timings on a real GPU, with no network.

A plugin's ops join by shipping a `cases` module with `CASES` and, if it chooses kernels by timing them,
`forget_timings`. Nothing that a worker imports at its start may import transformers, because Unsloth must come first.
"""

from trainboost_devtools.gpu_check.command import main

__all__ = ["main"]
