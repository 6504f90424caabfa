"""ggml's layout. Each row of `qweight` is one output's weights, in blocks that hold their own scales:

    weight = scale * level + offset

The kernels decode runs of 32 inputs. With `runs`, the layer's run i is the stored run `runs[i]`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_peft.ops.packed import PackedWeight

RUN = 32


# By name: ggml's number for the type, the weights in a block, and its bytes.
BLOCK_TYPES = {
    "F32": (0, 32, 128),
    "F16": (1, 32, 64),
    "BF16": (30, 32, 64),
    "Q4_0": (2, 32, 18),
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "MXFP4": (39, 32, 17),
}


def _values(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.clone(memory_format=torch.contiguous_format).view(dtype).float()


def _half(blocks: Tensor, at: int) -> Tensor:
    return _values(blocks[:, at : at + 2], torch.float16)


def _fields(data: Tensor, span: int, bits: int) -> Tensor:
    """Unpacks each `span` bytes in turn: the lowest field of every byte first, then the next field, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, span)) >> shifts & (1 << bits) - 1).flatten(1)


def _legacy_blocks(blocks: Tensor, bits: int, has_offset: bool) -> Tensor:
    levels = _fields(blocks[:, -16:], 16, 4)
    if bits == 5:
        levels |= _fields(blocks[:, -20:-16], 1, 1) << 4
    if has_offset:
        return _half(blocks, 0) * levels + _half(blocks, 2)
    return _half(blocks, 0) * (levels.float() - 2 ** (bits - 1))


def _k_blocks(blocks: Tensor, bits: int) -> Tensor:
    """Each run has a 6-bit factor for the block's scale, and one for its offset."""
    levels = _fields(blocks[:, -128:], 32, 4)
    if bits == 5:
        levels |= _fields(blocks[:, 16:48], 32, 1) << 4
    scales, offsets, rest = blocks[:, 4:16].split(4, 1)
    scales = _half(blocks, 0) * torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), 1)
    offsets = _half(blocks, 2) * torch.cat((offsets & 63, rest >> 4 | offsets >> 6 << 4), 1)
    return scales[..., None] * levels.unflatten(1, (8, RUN)) - offsets[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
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
    2: partial(_legacy_blocks, bits=4, has_offset=False),
    3: partial(_legacy_blocks, bits=4, has_offset=True),
    6: partial(_legacy_blocks, bits=5, has_offset=False),
    7: partial(_legacy_blocks, bits=5, has_offset=True),
    8: lambda blocks: _half(blocks, 0) * _values(blocks[:, 2:], torch.int8),
    12: partial(_k_blocks, bits=4),
    13: partial(_k_blocks, bits=5),
    14: _q6_k,
    39: _mxfp4,
}


class _Fields(NamedTuple):
    out_features: int
    in_features: int
    qweight: Tensor
    runs: Tensor | None
    ggml_type: int
    block_weights: int
    block_bytes: int


class BlockWeight(_Fields, PackedWeight):
    name = "blocks"

    def decode(self, out: Tensor) -> Tensor:
        blocks = self.qweight[: len(out)].reshape(-1, self.block_bytes)
        values = _DECODERS[self.ggml_type](blocks).view(len(out), out.shape[1] // RUN, RUN)
        return out.copy_((values if self.runs is None else values[:, self.runs]).flatten(1))
