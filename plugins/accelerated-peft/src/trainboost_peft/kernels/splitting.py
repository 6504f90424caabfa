"""How a product of a few rows is spread over a GPU."""

import torch
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv

ROWS, DEPTH, WIDTH = 16, 32, 64
"""The tile. 16 rows are the least that tensor cores take."""

_PROGRAMS = 1024


def split_product(x: Tensor, width: int, tile_width: int = WIDTH) -> tuple[tuple[int, int, int], int, Tensor]:
    """The grid, the inputs that each program takes, and room for the programs' partial sums.

    Outputs alone would give too few programs to keep memory busy. There are no atomics, so that runs repeat exactly.
    """
    columns = cdiv(width, tile_width)
    span = max(4, cdiv(cdiv(x.shape[1], DEPTH) * columns, _PROGRAMS)) * DEPTH
    grid = columns, cdiv(x.shape[1], span), cdiv(len(x), ROWS)
    return grid, span, x.new_empty(grid[1], len(x), width, dtype=torch.float32)
