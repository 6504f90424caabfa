"""Sorts the router's choices by expert, with no capacity limit and no wait for the device.

Choice k of token t is slot `t * top_k + k`. Expert e's slots are `order[offsets[e] : offsets[e + 1]]`, in rising order.
"""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Triton
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.kernels.tensors import widen
from trainboost_moe import native

MOST_COMPARISONS = 1 << 25
"""Slots times experts. Beyond this, a radix sort beats the kernel that compares every slot with every expert."""


def route(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """`order` and `offsets`, in int32."""
    choices = indices.reshape(-1).long().contiguous()
    if len(choices) and choices.is_cuda and forced_backend() != "reference" and _has_cub(choices.device, experts):
        return native.route(choices, experts)
    return _reference(choices, experts)


def _sort(weights: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order, offsets = route(indices, experts)
    return order, offsets, widen(weights).reshape(-1).index_select(0, order)


def _samples(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """For the first-use check: so few choices that one wrong offset shows, and so many that the loops repeat."""
    weights, indices, experts = args
    tokens = torch.arange(13_000 // indices.shape[1] + 1, device=indices.device) % len(indices)
    return [(weights[rows], indices[rows], experts) for rows in (tokens[:37], tokens)]


# `order`, `offsets`, and the router's weights in that order. Inputs are contiguous.
SORT = Kernel(_sort, Triton("trainboost_moe.kernels.routing:sort"), rows=_samples)


def _reference(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    ranked, order = choices.sort(stable=True)
    return order.int(), torch.searchsorted(ranked, torch.arange(experts + 1, device=choices.device), out_int32=True)


@cache
def _has_cub(device: torch.device, experts: int) -> bool:
    """Whether the CUDA library was built, and passes its first-use check."""
    if native.CUDA_LIBRARY.problem is not None or torch.version.hip:
        return False
    generator = torch.Generator().manual_seed(0)
    try:
        for count in (37, 50_021):  # CUB sorts few and many keys with different kernels
            choices = torch.randint(experts, (count,), generator=generator, device="cpu").to(device)
            if not all(map(torch.equal, native.route(choices, experts), _reference(choices, experts))):
                raise ArithmeticError("its result differs")
    except (ArithmeticError, RuntimeError) as error:
        warnings.warn(
            f"The CUDA routing failed its first-use check ({error}). PyTorch's sort runs instead.", stacklevel=2
        )
        return False
    return True
