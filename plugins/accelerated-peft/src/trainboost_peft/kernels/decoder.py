"""What a format gives the kernels in packed.py."""

from typing import Any, NamedTuple


class TileDecoder(NamedTuple):
    decode: Any
    """A Triton function of `(n, k, width, depth, *settings, *tensors)`, for a weight of `[width, depth]`.

    It gives a row of 32 weights, from input `k` on, for each output in the column `n`. `k` is a multiple of 32, and is
    a scalar or a column. Outputs may lie beyond the weight.
    """
    settings: tuple[int, ...]
    runs: int
    """How many such rows a program dequantises."""
    width: int = 64
    """How many outputs a program multiplies, with this many `warps`."""
    warps: int = 4
