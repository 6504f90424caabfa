"""Plain causal attention in little memory, for the float32 truth on a long row.

On CUDA, float32 SDPA with grouped heads runs the math kernel. That keeps every score: 8 GiB a layer at 16,384 tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_QUERIES = 128


def blockwise_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`, on rows with no padding. Backward computes each block's scores again."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))

    def attend(block: Tensor, start: int) -> Tensor:
        scores = scaling * block @ key.mT
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).triu(start + 1)
        return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ value

    blocks = enumerate(query.split(_QUERIES, 2))
    outputs = [checkpoint(attend, block, index * _QUERIES, use_reentrant=False) for index, block in blocks]
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None
