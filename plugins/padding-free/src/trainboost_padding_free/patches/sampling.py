"""Draws the tokens that `torch.multinomial` would draw on a CPU, where that takes as long as a small model's step.

It gives each token a uniform `u`, and picks the greatest `p / -log(1 - u)`, on one thread. That is at most `p / u`,
which rules out nearly every token without a logarithm.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

_MARGIN = 1 - 1e-5  # for float32's rounding


class Draw(LogitsProcessor):
    """Leaves each row only the token that it has drawn, for a greedy loop to take."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, multinomial(scores.softmax(-1)), 0)


def multinomial(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """For rows on a CPU. Gives `[rows, 1]`."""
    if probabilities.dtype != torch.float32 or not probabilities.sum().isfinite():
        return probabilities.multinomial(1, generator=generator)  # which rounds otherwise, or raises
    uniform = torch.empty_like(probabilities, dtype=torch.float64).uniform_(generator=generator)

    def exact(*places: np.ndarray) -> np.ndarray:
        return (probabilities[places] / uniform[places].neg().log1p().neg().float()).numpy()

    bounds = (probabilities / uniform.float()).numpy()
    reached = exact(np.arange(len(bounds)), bounds.argmax(1))
    places = np.unravel_index(np.flatnonzero(bounds >= _MARGIN * reached[:, None]), bounds.shape)
    bounds[places] = exact(*places)
    return torch.from_numpy(bounds.argmax(1))[:, None]


@cache
def draws_as_torch() -> bool:
    """Another build may take its random numbers from elsewhere."""
    probabilities = torch.linspace(0, 3, 4096, dtype=torch.float32, device="cpu").view(8, -1).softmax(-1)
    ours, stock = (torch.Generator().manual_seed(0) for _ in range(2))
    is_same = torch.equal(multinomial(probabilities, ours), probabilities.multinomial(1, generator=stock))
    return is_same and torch.equal(ours.get_state(), stock.get_state())
