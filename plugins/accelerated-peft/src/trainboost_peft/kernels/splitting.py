"""How a product of a few rows is spread over a GPU."""

import torch
import triton
from torch import Tensor

ROWS, DEPTH, WIDTH = 16, 32, 64
"""The tile. 16 rows are the least that tensor cores take."""

_PROGRAMS = 1024


def split_product(x: Tensor, width: int) -> tuple[tuple[int, int, int], int, Tensor]:
    """The grid, the inputs that each program takes, and room for the programs' partial sums.

    Outputs alone would give too few programs to keep memory busy. There are no atomics, so that runs repeat exactly.
    """
    columns = triton.cdiv(width, WIDTH)
    span = max(4, triton.cdiv(triton.cdiv(x.shape[1], DEPTH) * columns, _PROGRAMS)) * DEPTH
    grid = columns, triton.cdiv(x.shape[1], span), triton.cdiv(len(x), ROWS)
    return grid, span, x.new_empty(grid[1], len(x), width, dtype=torch.float32)
