"""Many experts' packed weights, decoded in one launch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Triton
from trainboost_peft.ops.packed import PackedWeight


class PackedStack(NamedTuple):
    """A `WeightStack`. Each tensor of its `parts` has a first dimension of experts."""

    parts: tuple[PackedWeight, ...]
    """Two if the checkpoint keeps gate and up as separate layers. Each then takes a launch."""
    is_interleaved: bool = False
    """Whether the parts' outputs alternate. Otherwise they follow each other."""

    @property
    def shape(self) -> tuple[int, int, int]:
        part = self.parts[0]
        return part.qweight.shape[0], len(self.parts) * part.out_features, part.in_features

    def matmul_t(self, x: Tensor, expert: int) -> Tensor:
        outs = [part.select(expert).matmul_t(x) for part in self.parts]
        return outs[0] if len(outs) == 1 else torch.stack(outs, 2 if self.is_interleaved else 1).flatten(1)

    def matmul(self, x: Tensor, expert: int) -> Tensor:
        count = len(self.parts)
        lefts = x.unflatten(1, (-1, count)).unbind(2) if self.is_interleaved else x.chunk(count, 1)
        total = self.parts[0].select(expert).matmul(lefts[0].contiguous())
        for part, left in zip(self.parts[1:], lefts[1:], strict=True):
            total = part.select(expert).matmul(left.contiguous(), total)
        return total

    def dequantize(self, dtype: torch.dtype, experts: slice = slice(None), offsets: Tensor | None = None) -> Tensor:
        (count, outputs, inputs), parts = self.shape, self.parts
        chosen, is_input_major = range(count)[experts], parts[0].is_input_major
        if len(chosen) == len(parts) == 1 and offsets is None:
            return parts[0].select(chosen.start).dequantize(dtype)[None]
        sides = (inputs, outputs) if is_input_major else (outputs, inputs)
        out = parts[0].qweight.new_empty(len(chosen), *sides, dtype=dtype)
        out = out.mT if is_input_major else out
        for place, part in enumerate(parts):
            target = out[:, place :: len(parts)] if self.is_interleaved else out.chunk(len(parts), 1)[place]
            if offsets is not None:
                DEQUANTIZE_STACK(target.mT if is_input_major else target, part, chosen.start, offsets)
                continue
            for dense, expert in zip(target, chosen, strict=True):
                dense.copy_(part.select(expert).dequantize(dtype))
        return out


def stack_weights(weights: Sequence[Any]) -> Any:
    """One part of a stack, from weights that differ only in their tensors' values."""
    fields = zip(*weights, strict=True)
    return weights[0]._make(torch.stack(each) if isinstance(each[0], Tensor) else each[0] for each in fields)


def _dequantize_stack(out: Tensor, weight: PackedWeight, first: int, offsets: Tensor) -> Tensor:
    """Decodes expert `first + i` into `out[i]`, if `offsets` gives it any tokens."""
    for place, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end:
            weight.select(first + place).decode(out[place])
    return out


def _few_experts(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the first-use check: the first rows of up to three experts, the second of which has no tokens."""
    out, weight, _, offsets = args
    return out[:3, :37], weight.select(slice(3)), 0, offsets.new_tensor([0, 1, 1, 2][: len(offsets)])


DEQUANTIZE_STACK = Kernel(
    _dequantize_stack, Triton("trainboost_peft.kernels.packed:dequantize_stack"), rows=_few_experts
)
