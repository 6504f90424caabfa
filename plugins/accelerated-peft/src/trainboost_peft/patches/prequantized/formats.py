"""Repacks one layer of a safetensors checkpoint for our kernels. No weight changes its value."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_peft.ops.bit_fields import pack, unpack, word_count
from trainboost_peft.ops.blocks import RUN
from trainboost_peft.ops.fp8 import Fp8Weight
from trainboost_peft.ops.gptq import WIDTHS
from trainboost_peft.patches.blocks import BlockLinear
from trainboost_peft.patches.gptq.layer import GptqLinear, packed_shapes
from trainboost_peft.patches.layer import QuantizedLinear, linear_shape
from trainboost_peft.patches.source import FLOAT_DTYPES, Parts, require_tensor

SUFFIXES = ("qweight", "weight_packed", "weight_scale", "scale_inv", "_blocks")
"""A packed layer has a tensor whose name ends in one of these."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word
_FLOATS = tuple(FLOAT_DTYPES.values())


class Fp8Linear(QuantizedLinear):
    def __init__(self, source: Any, dtype: torch.dtype, tensors: Parts, tile: tuple[int, int]) -> None:
        super().__init__(source, dtype, tensors)
        self.tile = tile

    def packed(self, whole: bool = False) -> Fp8Weight:
        tensors = self.checked("qweight"), self.checked("scales")
        return Fp8Weight(self.out_features, self.in_features, *tensors, *self.tile)


def unsupported_reason(settings: Mapping[str, Any]) -> str | None:
    """Why a checkpoint with this `quantization_config` can't be read, if it can't."""
    method = settings.get("quant_method")
    if method == "awq":
        layout, bits = str(settings.get("version") or settings.get("format") or "gemm").lower(), settings.get("bits", 4)
        return None if (layout, bits) == ("gemm", 4) else f"it is AWQ in {bits} bits and the {layout} layout"
    if method == "fp8":
        return None if settings.get("expert_dtype", "fp8") == "fp8" else "its experts are not FP8"
    if method != "compressed-tensors":
        return None if method == "mxfp4" else f"it is quantised with {method}" if method else "it is not quantised"
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "it has transforms or sparse weights"
    known = {("int", bits) for bits in WIDTHS} if settings.get("format") == "pack-quantized" else {("float", 8)}
    grids = {(each.get("type"), each.get("num_bits")) for each in _grids(settings)}
    is_known = settings.get("format") in ("pack-quantized", "float-quantized", "naive-quantized")
    return None if is_known and grids and grids <= known else f"it is in the format {settings.get('format')}"


def repacked(source: Any, dtype: torch.dtype, parts: Parts, settings: Mapping[str, Any]) -> QuantizedLinear:
    """The layer that takes the place of `source`."""
    read = _awq if "qweight" in parts else _integers if "weight_packed" in parts else _fp8
    return (_mxfp4 if "blocks" in parts else read)(source, dtype, parts, settings)


def _awq(source: Any, dtype: torch.dtype, parts: Parts, settings: Mapping[str, Any]) -> GptqLinear:
    """AWQ has GPTQ's grid, but packs along the outputs, and shuffles the eight in each word."""
    (outputs, inputs), group_size = linear_shape(source), settings.get("group_size", 128)
    shapes = packed_shapes(outputs, inputs, 4, group_size)

    def fields(name: str, rows: int) -> Tensor:
        words = require_tensor(parts, name, (rows, outputs / 8), torch.int32)
        return unpack(words.t(), 4, outputs).unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)

    tensors = {
        "qweight": pack(fields("qweight", inputs).t(), 4),
        "qzeros": pack(fields("qzeros", shapes["scales"][0]), 4).t().contiguous(),
        "scales": require_tensor(parts, "scales", shapes["scales"], *_FLOATS).clone(),
    }
    return GptqLinear(source, dtype, tensors, 4, group_size, "exact")


def _integers(source: Any, dtype: torch.dtype, parts: Parts, settings: Mapping[str, Any]) -> GptqLinear:
    """compressed-tensors' packed integers are GPTQ's tensors, transposed."""
    outputs, inputs = linear_shape(source)

    def shapes_of(grid: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        return packed_shapes(outputs, inputs, grid["num_bits"], grid.get("group_size") or -1)

    def misfits(grid: Mapping[str, Any]) -> int:
        pairs = ("weight_packed", "qweight"), ("weight_scale", "scales")
        wrong = sum(name in parts and parts[name].shape[::-1] != shapes_of(grid)[ours] for name, ours in pairs)
        return wrong + (grid.get("symmetric", True) == ("weight_zero_point" in parts))

    grid = min(_grids(settings), key=misfits)  # a checkpoint may have several
    bits, shapes = grid["num_bits"], shapes_of(grid)
    tensors = {
        "qweight": require_tensor(parts, "weight_packed", (outputs, word_count(inputs, bits)), torch.int32).t(),
        "qzeros": pack(parts["weight_packed"].new_full((outputs, shapes["scales"][0]), 1 << bits - 1), bits).t(),
        "scales": require_tensor(parts, "weight_scale", shapes["scales"][::-1], *_FLOATS).t(),
    }
    if not grid.get("symmetric", True):
        tensors["qzeros"] = require_tensor(parts, "weight_zero_point", shapes["qzeros"][::-1], torch.int32).t()
    if "weight_g_idx" in parts and (parts["weight_g_idx"] >= 0).any():
        tensors["g_idx"] = require_tensor(parts, "weight_g_idx", (inputs,), torch.int32, torch.int64)
    tensors = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    return GptqLinear(source, dtype, tensors, bits, grid.get("group_size") or -1, "exact")


def _fp8(source: Any, dtype: torch.dtype, parts: Parts, settings: Mapping[str, Any]) -> Fp8Linear:
    """There is a scale for each tile, for each output or for the whole layer."""
    shape, name = linear_shape(source), "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
    values = require_tensor(parts, "weight", shape, torch.float8_e4m3fn).view(torch.uint8)
    stated = [settings.get("weight_block_size"), *(each.get("block_structure") for each in _grids(settings))]
    counts = tuple(parts[name].shape) if name in parts and parts[name].ndim == 2 else (1, 1)
    even = [max(1, side // max(1, count)) for side, count in zip(shape, counts, strict=True)]
    tiles = [tile for tile in filter(None, stated) if counts == (-(-shape[0] // tile[0]), -(-shape[1] // tile[1]))]
    height, width = tiles[0] if tiles else even
    counts = -(-shape[0] // height), -(-shape[1] // width)
    scales = {name: parts[name].reshape(1, 1)} if name in parts and parts[name].numel() == 1 else parts
    found = require_tensor(scales, name, counts, *_FLOATS, torch.uint8, torch.float8_e8m0fnu)
    found = (found.view(torch.float8_e8m0fnu) if found.dtype == torch.uint8 else found).float()
    if shape[1] % RUN or width % RUN:
        raise UnsupportedModelError(f"its {shape[1]} inputs, in tiles of {width}, are not whole runs of {RUN}.")
    return Fp8Linear(source, dtype, {"qweight": values.clone(), "scales": found.clone()}, (height, width))


def _mxfp4(source: Any, dtype: torch.dtype, parts: Parts, settings: Mapping[str, Any]) -> BlockLinear:
    """A checkpoint's byte holds two neighbouring weights, and ggml's holds two that are 16 apart."""
    outputs, inputs = linear_shape(source)
    pairs = require_tensor(parts, "blocks", (outputs, inputs / 32, 16), torch.uint8)
    powers = require_tensor(parts, "scales", (outputs, inputs / 32), torch.uint8)
    low, high = torch.stack((pairs & 15, pairs >> 4), -1).flatten(2).chunk(2, 2)
    return BlockLinear(source, dtype, "MXFP4", torch.cat((powers[..., None], low | high << 4), 2).flatten(1))


def _grids(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    return (each["weights"] for each in (settings.get("config_groups") or {}).values() if each.get("weights"))
