"""Checks a checkpoint's GPTQ tensors against the layer that they stand for."""

from typing import Any

import torch

from trainboost import UnsupportedModelError
from trainboost_peft.ops.gptq import WIDTHS
from trainboost_peft.patches.gptq.layer import GptqLinear, packed_shapes
from trainboost_peft.patches.gptq.settings import zero_style
from trainboost_peft.patches.layer import linear_shape
from trainboost_peft.patches.source import FLOAT_DTYPES, Parts, require_tensor

_DTYPES = {
    "qweight": [torch.int32],
    "qzeros": [torch.int32],
    "scales": [*FLOAT_DTYPES.values()],
    "g_idx": [torch.int32, torch.int64],
}


def stored_layer(source: Any, parts: Parts, settings: dict[str, Any], is_empty: bool = False) -> GptqLinear:
    """The layer on these `parts`. If `is_empty`, it is on the meta device, for transformers to load them."""
    if "B" in parts:
        raise UnsupportedModelError("it is in the Marlin layout. Use a plain GPTQ checkpoint.")
    outputs, inputs = linear_shape(source)
    bits, group_size = _grid((outputs, inputs), parts, settings)
    shapes, tensors = packed_shapes(outputs, inputs, bits, group_size), {}
    if "qweight" in parts and parts["qweight"].shape != shapes["qweight"] and parts["qweight"].shape[:1] == (inputs,):
        raise UnsupportedModelError("it is packed along its outputs, as AWQ is. Use a plain GPTQ checkpoint.")
    if "g_idx" not in parts and not settings.get("desc_act"):
        del shapes["g_idx"]
    for name, shape in shapes.items():
        tensor = require_tensor(parts, name, shape, *_DTYPES[name], suspect="'bits' and 'group_size'")
        tensors[name] = torch.empty(shape, dtype=tensor.dtype, device="meta") if is_empty else tensor
    if "bias" in parts and source.bias is None:  # auto-gptq gives every layer one
        with torch.device("cpu"):  # the model is being built on the meta device
            if parts["bias"].any():
                raise UnsupportedModelError("it has a bias that the model lacks. Check config.json.")
    return GptqLinear(source, source.weight.dtype, tensors, bits, group_size, zero_style(settings))


def _grid(shape: tuple[int, int], parts: Parts, settings: dict[str, Any]) -> tuple[int, int]:
    """The bits and group size. Under gptqmodel's `dynamic` they vary by layer, and the tensors' shapes tell them."""
    stated = settings["bits"], settings["group_size"]
    if not settings.get("dynamic") or "g_idx" not in parts:
        return stated
    sizes = [each.get("group_size", stated[1]) for each in settings["dynamic"].values() if isinstance(each, dict)]
    grids = [(bits, size) for bits in (stated[0], *WIDTHS) for size in (stated[1], *sizes)]
    found = {name: tuple(each.shape) for name, each in parts.items() if name in _DTYPES}
    return next((grid for grid in grids if packed_shapes(*shape, *grid) == found), stated)
