"""Many experts' weights, decoded in one launch. Each packed tensor has a row for each expert."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel
from trainboost_peft.ops.linear import KERNELS, Packed, decode

DECODER = f"{__name__}:Decoder"


def describe_stack(experts: int, parts: Sequence[tuple[Packed, Sequence[torch.dtype]]], is_interleaved: bool) -> str:
    """The `form` of a `PackedStack` whose outputs come from these layers, each with its tensors' true dtypes."""
    layers = [[*layer[:4], [str(dtype).removeprefix("torch.") for dtype in dtypes]] for layer, dtypes in parts]
    return json.dumps([experts, is_interleaved, layers])


class Decoder:
    """A `StackDecoder`. GPTQ keeps gate and up as two layers, and each then takes a launch."""

    def __init__(self, form: str) -> None:
        experts, self._is_interleaved, layers = json.loads(form)
        self._layers = [
            (Packed._make([*layer, []]), [getattr(torch, name) for name in dtypes]) for *layer, dtypes in layers
        ]
        self.shape = experts, sum(layer[1] for layer in layers), layers[0][2]

    def __call__(self, tensors: list[Tensor], experts: slice, dtype: torch.dtype, offsets: Tensor | None) -> Tensor:
        (count, outputs, inputs), remaining, layers = self.shape, iter(tensors), []
        for layer, dtypes in self._layers:
            layers.append(layer._replace(tensors=[next(remaining)[experts].view(each) for each in dtypes]))
        count, is_transposed = len(range(count)[experts]), layers[0].layout == "gptq"
        if count == 1 and offsets is None and len(layers) == 1:
            return _one_expert(layers[0], 0, dtype)[None]
        out = tensors[0].new_empty((count, inputs, outputs) if is_transposed else (count, outputs, inputs), dtype=dtype)
        out = out.mT if is_transposed else out
        for place, layer in enumerate(layers):
            part = out[:, place :: len(layers)] if self._is_interleaved else out.chunk(len(layers), 1)[place]
            if offsets is None:
                for expert in range(count):
                    part[expert] = _one_expert(layer, expert, dtype)
            else:
                STACKS[layer.layout](part.mT if is_transposed else part, offsets, *layer.settings, *layer.tensors)
        return out


def _one_expert(layer: Packed, expert: int, dtype: torch.dtype) -> Tensor:
    return decode(*layer[:4], [tensor[expert] for tensor in layer.tensors], dtype)


def _dequantize(layout: str, out: Tensor, offsets: Tensor, *layer: int | Tensor) -> Tensor:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end:
            KERNELS[layout][0].reference(out[expert], *(t[expert] if isinstance(t, Tensor) else t for t in layer))
    return out


def _few_experts(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the first-use check: the first rows of up to three experts, the second of which has no tokens."""
    out, offsets, *layer = args
    offsets = offsets.new_tensor([0, 1, 1, 2][: len(offsets)])
    return out[:3, :37], offsets, *(each[:3] if isinstance(each, Tensor) else each for each in layer)


# Each is its layout's DEQUANTIZE, for the experts to which `offsets` gives tokens. The codebook's takes no strides.
STACKS: dict[str, Kernel[..., Tensor]] = {
    layout: Kernel(
        partial(_dequantize, layout), rows=_few_experts, triton=f"trainboost_peft.kernels.{layout}:dequantize_stack"
    )
    for layout in KERNELS
}
