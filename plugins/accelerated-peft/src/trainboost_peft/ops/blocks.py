"""ggml's layout. Each row of `qweight` is one output's weights, in blocks that hold their own scales:

    weight = scale * level + offset

The kernels decode runs of 32 inputs. With `runs`, the layer's run i is the stored run `runs[i]`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul
from trainboost_peft import native

RUN = 32


class Kind(NamedTuple):
    """The layout's settings."""

    number: int
    """ggml's, or for FP8 our own."""
    weights: int
    size: int
    """Bytes of a block of that many `weights`."""


KINDS = {
    "F32": Kind(0, 32, 128),
    "F16": Kind(1, 32, 64),
    "BF16": Kind(30, 32, 64),
    "Q4_0": Kind(2, 32, 18),
    "Q4_1": Kind(3, 32, 20),
    "Q5_0": Kind(6, 32, 22),
    "Q5_1": Kind(7, 32, 24),
    "Q8_0": Kind(8, 32, 34),
    "Q4_K": Kind(12, 256, 144),
    "Q5_K": Kind(13, 256, 176),
    "Q6_K": Kind(14, 256, 210),
    "MXFP4": Kind(39, 32, 17),
    # A float32 scale, and then E4M3 values.
    "FP8": Kind(1000, 128, 132),
    "FP8_SHORT": Kind(1000, 32, 36),
}


def _values(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.clone(memory_format=torch.contiguous_format).view(dtype).float()


def _half(blocks: Tensor, at: int) -> Tensor:
    return _values(blocks[:, at : at + 2], torch.float16)


def _fields(data: Tensor, span: int, bits: int) -> Tensor:
    """The lowest fields of `span` bytes come first, then their next ones, and then those of the next bytes."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, span)) >> shifts & (1 << bits) - 1).flatten(1)


def _small_blocks(blocks: Tensor, bits: int, has_offset: bool) -> Tensor:
    levels = _fields(blocks[:, -16:], 16, 4)
    if bits == 5:
        levels |= _fields(blocks[:, -20:-16], 1, 1) << 4
    if has_offset:
        return _half(blocks, 0) * levels + _half(blocks, 2)
    return _half(blocks, 0) * (levels.float() - 2 ** (bits - 1))


def _super_blocks(blocks: Tensor, bits: int) -> Tensor:
    """Each run has a 6-bit factor for the block's scale, and one for its offset."""
    levels = _fields(blocks[:, -128:], 32, 4)
    if bits == 5:
        levels |= _fields(blocks[:, 16:48], 32, 1) << 4
    scales, offsets, rest = blocks[:, 4:16].split(4, 1)
    scales = _half(blocks, 0) * torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), 1)
    offsets = _half(blocks, 2) * torch.cat((offsets & 63, rest >> 4 | offsets >> 6 << 4), 1)
    return scales[..., None] * levels.unflatten(1, (8, RUN)) - offsets[..., None]


def _six_bits(blocks: Tensor) -> Tensor:
    levels = (_fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4).float() - 32
    return (_half(blocks, 208) * _values(blocks[:, 192:208], torch.int8))[..., None] * levels.unflatten(1, (16, 16))


def _mxfp4(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, 1:], 16, 4).int()
    exponents, odd = codes >> 1 & 3, codes & 1
    doubled = torch.where(exponents == 0, odd, (2 + odd) << exponents >> 1) * (1 - (codes >> 3) * 2)
    power = blocks[:, :1].int()
    return torch.where(power < 2, 1 << 21 << power.clamp(max=1), power - 1 << 23).view(torch.float32) * doubled


_DECODERS: dict[int, Callable[[Tensor], Tensor]] = {
    0: partial(_values, dtype=torch.float32),
    1: partial(_values, dtype=torch.float16),
    30: partial(_values, dtype=torch.bfloat16),
    2: partial(_small_blocks, bits=4, has_offset=False),
    3: partial(_small_blocks, bits=4, has_offset=True),
    6: partial(_small_blocks, bits=5, has_offset=False),
    7: partial(_small_blocks, bits=5, has_offset=True),
    8: lambda blocks: _half(blocks, 0) * _values(blocks[:, 2:], torch.int8),
    12: partial(_super_blocks, bits=4),
    13: partial(_super_blocks, bits=5),
    14: _six_bits,
    39: _mxfp4,
    1000: lambda blocks: _values(blocks[:, :4], torch.float32) * _values(blocks[:, 4:], torch.float8_e4m3fn),
}


def _dequantize(out: Tensor, kind: int, weights: int, size: int, qweight: Tensor, runs: Tensor | None = None) -> Tensor:
    values = _DECODERS[kind](qweight[: len(out)].reshape(-1, size)).view(len(out), out.shape[1] // RUN, RUN)
    return out.copy_((values if runs is None else values[:, runs]).flatten(1))


def _multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    return matmul(x, DEQUANTIZE.reference(x.new_empty(width, x.shape[1]), *layer).t())


# Fills `out [outputs, inputs]` with the first rows of the weight.
DEQUANTIZE: Kernel[..., Tensor] = Kernel(
    _dequantize,
    rows={0: 0},
    triton="trainboost_peft.kernels.blocks:dequantize",
    native=(native.LIBRARY, native.blocks_dequantize),
)
# x weight^T for a few rows. The fast twins never write the dense weight out.
MULTIPLY: Kernel[..., Tensor] = Kernel(
    _multiply,
    rows={0: 0},
    triton="trainboost_peft.kernels.blocks:multiply",
    native=(native.LIBRARY, native.blocks_multiply),
    multiplies=True,
)
