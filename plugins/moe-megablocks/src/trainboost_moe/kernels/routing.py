"""A counting sort in one launch: a program for each expert reads every choice twice. See ops/routing.py."""

import torch
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import jit

_TILE = {"BLOCK": 4096, "num_warps": 16}


@jit("tokens")
def _sort_kernel(
    order, offsets, scales, weights, choices, tokens, experts, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # The first and last programs take the choices that name no expert, so that `order` has every slot.
    expert, slots = tl.program_id(0) - 1, tokens * TOP_K
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        earlier += (tl.maximum(tl.load(choices + slot, slot < slots, other=experts).to(tl.int32), -1) < expert).to(
            tl.int32
        )
    first = tl.sum(earlier)
    tl.store(offsets + expert, first, expert >= 0)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        choice = tl.load(choices + slot, slot < slots, other=0).to(tl.int32)
        is_mine = (tl.minimum(tl.maximum(choice, -1), experts) == expert) & (slot < slots)
        row = first + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(order + row, slot, is_mine)
        tl.store(scales + row, tl.load(weights + tl.where(is_mine, slot, 0)), is_mine)
        first += tl.sum(is_mine.to(tl.int32))


def sort(weights: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, top_k), slots = indices.shape, indices.numel()
    order, offsets = weights.new_empty(slots, dtype=torch.int32), weights.new_empty(experts + 1, dtype=torch.int32)
    scales = weights.new_empty(slots, dtype=torch.float32)
    _sort_kernel[(experts + 2,)](order, offsets, scales, weights, indices, tokens, experts, top_k, **_TILE)
    return order, offsets, scales
