"""Dropout masks. They are the ones that stock draws from the same seed, so checkpointing replays them too."""

from functools import cache

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.kernels.tensors import as_rows, is_traced


def draw_mask(x: Tensor, dropout: float, dtype: torch.dtype, width: int | None = None) -> Tensor | None:
    """Draw as `nn.Dropout` does on `x.to(dtype)`. With a `width`, for a contiguous tensor with that many columns."""
    if not dropout:
        return None
    dtype = torch.bool if x.device.type == "cpu" else dtype
    blank = torch.empty_like(x, dtype=dtype) if width is None else x.new_empty((*x.shape[:-1], width), dtype=dtype)
    if dtype != torch.bool:
        mask = torch.native_dropout(blank, dropout, True)[1]
    elif _can_draw_natively(blank):
        mask = native.bernoulli(blank, 1 - dropout, torch.default_generator)
    else:
        mask = blank.bernoulli_(1 - dropout)
    return as_rows(mask.contiguous())


def _can_draw_natively(blank: Tensor) -> bool:
    is_plain = not is_traced() and type(blank) is Tensor and blank.numel() > 0 and blank.is_contiguous()
    return is_plain and runs_native(native.LIBRARY, blank.device, {torch.float32}) and _draws_as_torch_does()


@cache
def _draws_as_torch_does() -> bool:
    """Whether our generator gives torch's mask. It doesn't where torch uses MKL, which is fast already."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    if ours.get_state().nbytes != native.GENERATOR_BYTES:
        return False
    blank = torch.empty(1000, dtype=torch.bool, device="cpu")
    masks = native.bernoulli(blank.clone(), 0.6, ours), blank.bernoulli_(0.6, generator=theirs)
    return torch.equal(*masks) and torch.equal(ours.get_state(), theirs.get_state())
