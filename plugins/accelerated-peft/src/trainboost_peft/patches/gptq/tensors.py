"""Checks a checkpoint's GPTQ tensors against the layer that they stand for, before any is read."""

from collections.abc import Mapping
from typing import Any

import torch

from trainboost import UnsupportedModelError
from trainboost_kit.models.files import REDOWNLOAD
from trainboost_peft.ops.gptq import WIDTHS
from trainboost_peft.patches.gptq.layer import GptqLinear, packed_shapes
from trainboost_peft.patches.gptq.settings import zero_style
from trainboost_peft.patches.layer import linear_shape
from trainboost_peft.patches.source import FLOAT_DTYPES, INTEGER_DTYPES


def empty_layer(source: Any, parts: Mapping[str, Any], settings: dict[str, Any]) -> GptqLinear:
    """A layer on the meta device, ready for these `parts`."""
    if "B" in parts:
        raise UnsupportedModelError("it is in the Marlin layout. Use a plain GPTQ checkpoint.")
    if absent := {"qweight", "qzeros", "scales", *["g_idx"] * bool(settings.get("desc_act"))} - parts.keys():
        raise UnsupportedModelError(f"it has no {min(absent)}. {REDOWNLOAD}")
    bits, group_size = _grid(linear_shape(source), parts, settings)
    tensors = {}
    for part, shape in packed_shapes(*linear_shape(source), bits, group_size).items():
        if part in parts:
            _check(part, parts[part], shape, linear_shape(source))
            dtype = (FLOAT_DTYPES | INTEGER_DTYPES)[parts[part].get_dtype()]
            tensors[part] = torch.empty(shape, dtype=dtype, device="meta")
    if "bias" in parts and source.bias is None:  # auto-gptq gives every layer one
        with torch.device("cpu"):  # the model is being built on the meta device
            if parts["bias"][:].any():
                raise UnsupportedModelError("it has a bias that the model lacks. Check config.json.")
    return GptqLinear(source, source.weight.dtype, tensors, bits, group_size, zero_style(settings))


def _grid(shape: tuple[int, int], parts: Mapping[str, Any], settings: dict[str, Any]) -> tuple[int, int]:
    """The bits and group size. Under gptqmodel's `dynamic` they vary by layer, and the tensors' shapes tell them."""
    stated = settings["bits"], settings["group_size"]
    if not settings.get("dynamic") or "g_idx" not in parts:
        return stated
    sizes = [each.get("group_size", stated[1]) for each in settings["dynamic"].values() if isinstance(each, dict)]
    grids = [(bits, size) for bits in (stated[0], *WIDTHS) for size in (stated[1], *sizes)]
    found = {part: tuple(parts[part].get_shape()) for part in ("qweight", "qzeros", "scales", "g_idx")}
    return next((grid for grid in grids if packed_shapes(*shape, *grid) == found), stated)


def _check(part: str, tensor: Any, shape: tuple[int, ...], dense_shape: tuple[int, int]) -> None:
    found, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
    if part == "qweight" and found != shape and found[:1] == dense_shape[1:]:
        raise UnsupportedModelError("it is packed along its outputs, as AWQ is. Use a plain GPTQ checkpoint.")
    if found != shape or dtype not in {"scales": FLOAT_DTYPES, "g_idx": INTEGER_DTYPES}.get(part, ["I32"]):
        raise UnsupportedModelError(
            f"its {part} is {dtype}{list(found)}, but the model and its settings call for the shape {list(shape)} in "
            f"{'floats' if part == 'scales' else 'I32'}. "
            "Check 'bits' and 'group_size', and that the files belong together."
        )
