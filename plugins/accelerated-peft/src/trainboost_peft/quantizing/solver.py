"""The GPTQ algorithm (Frantar et al., 2022) for one weight matrix.

With H the inputs' Gram matrix, an error E in the weight costs trace(E^T H E) in the outputs. Inputs are rounded one at
a time, and those still to come are moved to make up for the error. With U the upper Cholesky factor of H's inverse, the
best move after input k is

    weight[j] -= U[k, j] * (weight[k] - rounded[k]) / U[k, k]       for j > k

and the error that remains costs (weight[k] - rounded[k])^2 / U[k, k]^2.
"""

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_peft.quantizing.grid import Grid, Levels

_BLOCK = 32  # inputs whose moves reach the later ones in a single matrix product


def solve(weight: Tensor, gram: Tensor, grid: Grid, damping: float, act_order: bool) -> Levels:
    """`weight` has a row for each input. Under `act_order`, those with the largest activations are rounded first."""
    count, size = len(weight), grid.size_for(len(weight))
    order = gram.diagonal().argsort(descending=True, stable=True) if act_order else torch.arange(count).to(gram.device)
    weight, upper = weight[order].contiguous(), _inverse_factor(gram[order][:, order], damping)
    cost, moves = upper.diagonal() ** -2, upper / upper.diagonal()[:, None]
    levels, scales, zeros = torch.empty_like(weight), [], []
    for first in range(0, count, size):
        last = min(first + size, count)
        scale, zero = grid.best_for(weight[first:last], cost[first:last])
        scales.append(scale)
        zeros.append(zero)
        for start in range(first, last, _BLOCK):
            end = min(start + _BLOCK, last)
            _round_block(
                weight[start:end], levels[start:end], moves[start:end, start:end], scale, -zero, grid.top - zero
            )
            weight[end:last].addmm_(moves[start:end, end:last].t(), weight[start:end], alpha=-1)
        levels[first:last] += zero
        weight[last:].addmm_(moves[first:last, last:].t(), weight[first:last], alpha=-1)
    place = order.argsort()
    return Levels(levels[place], torch.stack(zeros), torch.stack(scales), place // size)


def _round_block(weight: Tensor, steps: Tensor, moves: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
    """Fills `steps` with each weight's distance from the zero point, and leaves its rounding error in `weight`."""
    for k, (row, step, move) in enumerate(zip(weight, steps, moves.t(), strict=True)):
        row.addmv_(weight[:k].t(), move[:k], alpha=-1)
        torch.div(row, scale, out=step).round_().clamp_(low, high)
        row.addcmul_(step, scale, value=-1)


def _inverse_factor(gram: Tensor, damping: float) -> Tensor:
    """U, from the Cholesky factor of H with its rows and columns reversed, so that H is never inverted whole."""
    size, identity = gram.diagonal().mean(), torch.eye(len(gram), device=gram.device)
    if not size.isfinite():
        raise UnsupportedModelError("The model's activations overflow on this text. Check that its weights are whole.")
    if size == 0:  # no token reached the layer, so plain rounding is all that can be done
        return identity
    while True:
        lower, failed = torch.linalg.cholesky_ex((gram / size + damping * identity).flip(0, 1))
        if not failed:
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
        damping = max(10 * damping, 1e-4)  # too few tokens, or inputs that repeat each other
