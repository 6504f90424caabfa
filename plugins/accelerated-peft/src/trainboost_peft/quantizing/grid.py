"""The evenly spaced values that a group of weights may take. Weights have a row for each input, as GPTQ stores them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_SMALLEST_SCALE = 2.0**-24  # of float16


class Levels(NamedTuple):
    """`weight[k] = (levels[k] - zeros[groups[k]]) * scales[groups[k]]`"""

    levels: Tensor
    zeros: Tensor
    scales: Tensor
    groups: Tensor

    def outputs(self, start: int, end: int) -> "Levels":
        return Levels(self.levels[:, start:end], self.zeros[:, start:end], self.scales[:, start:end], self.groups)


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int
    symmetric: bool

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def size_for(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else self.group_size

    def spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point of the grid from `low` to `high`, widened to hold zero.

        The scale is rounded as it will be stored, so that the levels are chosen for the grid that will be read back.
        """
        low, high = low.clamp(max=0), high.clamp(min=0)
        span = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        scale = (span / self.top).clamp(min=_SMALLEST_SCALE).half().float()
        zero = torch.full_like(scale, 2 ** (self.bits - 1)) if self.symmetric else (-low / scale).round()
        return scale, zero.clamp(0, self.top)

    def best_for(self, group: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        """For each output, the grid with the least rounding error, when an error on input k costs `cost[k]`.

        A grid that clips the outliers is finer for all the rest.
        """
        low, high = group.aminmax(dim=0)
        shares = torch.linspace(1, 1 - 0.9 ** (2 * self.bits + 4), 8, device=group.device)[:, None]
        scales, zeros = self.spanning(shares * low, shares * high)
        errors = []
        for scale, zero in zip(scales, zeros, strict=True):
            steps = group / scale
            errors.append(cost @ steps.round().clamp_(-zero, self.top - zero).sub_(steps).square_() * scale.square())
        best = torch.stack(errors).argmin(0, keepdim=True)
        return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def round_to_nearest(weight: Tensor, grid: Grid) -> Levels:
    size = grid.size_for(len(weight))
    lows, highs = zip(*(group.aminmax(dim=0) for group in weight.split(size)), strict=True)
    scales, zeros = grid.spanning(torch.stack(lows), torch.stack(highs))
    groups = torch.arange(len(weight), device=weight.device) // size
    return Levels((weight / scales[groups]).round_().add_(zeros[groups]).clamp_(0, grid.top), zeros, scales, groups)
