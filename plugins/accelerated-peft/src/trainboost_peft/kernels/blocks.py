"""Decodes ggml's blocks. See ops/blocks.py for the layout and the types' numbers.

Blocks such as Q4_0's 18 bytes lie at any even address, so no load can be wide.
"""

from typing import Any

import triton
import triton.language as tl

from trainboost_peft.kernels.decoder import TileDecoder


@triton.jit
def _byte(at) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _read(at, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(DTYPE))).to(tl.float32)


@triton.jit
def _decode(
    n, k, width, depth, TYPE: tl.constexpr, WEIGHTS: tl.constexpr, SIZE: tl.constexpr, qweight, runs=None
) -> tl.tensor:
    row, run = tl.minimum(n, width - 1), k // 32
    if runs is not None:
        run = tl.load(runs + run)
    block = qweight + (row.to(tl.int64) * (depth // WEIGHTS) + run // (WEIGHTS // 32)) * SIZE
    run, i = run % (WEIGHTS // 32), tl.arange(0, 32)[None, :]
    if TYPE == 0:  # F32
        values = _read(block + 4 * i, tl.float32)
    elif TYPE == 1:  # F16
        values = _read(block + 2 * i, tl.float16)
    elif TYPE == 30:  # BF16
        halves = tl.load((block + 2 * i).to(tl.pointer_type(tl.int16)))
        values = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif TYPE == 8:  # Q8_0
        values = _read(block, tl.float16) * _read(block + 2 + i, tl.int8)
    elif TYPE == 39:  # MXFP4
        code, power = _byte(block + 1 + i % 16) >> i // 16 * 4 & 15, _byte(block)
        doubled = tl.where(code & 6 == 0, code & 1, (2 + (code & 1)) << (code >> 1 & 3) >> 1)
        scale = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
        values = scale * (doubled * (1 - (code >> 3) * 2))
    elif TYPE == 14:  # Q6_K
        low = _byte(block + run // 4 * 64 + run % 2 * 32 + i) >> run // 2 % 2 * 4 & 15
        high = _byte(block + 128 + run // 4 * 32 + i) >> run % 4 * 2 & 3
        scale = _read(block + 208, tl.float16) * _read(block + 192 + 2 * run + i // 16, tl.int8)
        values = scale * ((low | high << 4) - 32)
    elif WEIGHTS == 256:  # Q4_K and Q5_K
        own = block + 4 + run % 4
        first, second, rest = _byte(own), _byte(own + 4), _byte(own + 8)
        scale = _read(block, tl.float16) * tl.where(run < 4, first & 63, rest & 15 | first >> 6 << 4)
        offset = _read(block + 2, tl.float16) * tl.where(run < 4, second & 63, rest >> 4 | second >> 6 << 4)
        level = _byte(block + SIZE - 128 + run // 2 * 32 + i) >> run % 2 * 4 & 15
        if TYPE == 13:
            level |= (_byte(block + 16 + i) >> run & 1) << 4
        values = scale * level - offset
    else:  # Q4_0, Q4_1, Q5_0 and Q5_1
        level = _byte(block + SIZE - 16 + i % 16) >> i // 16 * 4 & 15
        if TYPE >= 6:
            level |= (_byte(block + SIZE - 20 + i // 8) >> i % 8 & 1) << 4
        if TYPE % 2:
            values = _read(block, tl.float16) * level + _read(block + 2, tl.float16)
        else:
            values = _read(block, tl.float16) * (level - (16 if TYPE >= 6 else 8))
    return values


def decoder(weight: Any) -> TileDecoder:
    return TileDecoder(_decode, (weight.ggml_type, weight.block_weights, weight.block_bytes), runs=64)
