"""The kernels of every packed format. Each format's module gives them a `decoder(weight)`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_peft.kernels import blocks, codebook, fp8, gptq

_DECODERS = {"blocks": blocks.decoder, "codebook": codebook.decoder, "fp8": fp8.decoder, "gptq": gptq.decoder}
_RUN = tl.constexpr(32)  # the inputs that a decoder gives at a time, for each output
_ROWS = tl.constexpr(16)  # the least that tensor cores take
_PROGRAMS = 1024  # that a product aims for, to keep memory busy


@triton.jit
def _of_expert(tensors, strides, expert) -> tl.tuple:
    moved = ()
    for i in tl.static_range(len(tensors)):
        moved += (tensors[i] + expert * strides[i],)  # type: ignore[assignment]
    return moved


@jit("offsets", "first", "lines")  # `lines`, so that the first-use check of a few runs the same binary
def _dequantize_kernel(
    out,
    out_strides,
    lines,
    length,
    tensors,
    strides,
    first,
    offsets,
    DECODE: tl.constexpr,
    SETTINGS: tl.constexpr,
    INPUT_MAJOR: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Fills `out [lines, length]`, or with `offsets`, one such matrix for each expert that has tokens."""
    if offsets is not None:
        place = tl.program_id(1).to(tl.int64)
        if tl.load(offsets + place) == tl.load(offsets + place + 1):
            return
        out, tensors = out + place * out_strides[0], _of_expert(tensors, strides, first + place)
    runs, within = tl.arange(0, RUNS)[:, None], tl.arange(0, _RUN)[None, :]
    if INPUT_MAJOR:  # a program takes the same inputs of neighbouring outputs
        tiles = tl.cdiv(length, RUNS)
        n, k = tl.program_id(0) % tiles * RUNS + runs, tl.program_id(0) // tiles * _RUN
        tile, line, column = DECODE(n, k, length, lines, *tl.tuple(SETTINGS), *tensors), k + within, n
    else:  # a program takes runs that follow each other
        index, per_line = tl.program_id(0) * RUNS + runs, tl.cdiv(length, _RUN)
        n, k = index // per_line, index % per_line * _RUN
        tile, line, column = DECODE(n, k, lines, length, *tl.tuple(SETTINGS), *tensors), n, k + within
    places = out + line.to(tl.int64) * out_strides[-2] + column * out_strides[-1]
    tl.store(places, tile, (line < lines) & (column < length))


@jit("rows")
def _multiply_kernel(
    sums,
    x,
    stride,
    rows,
    width,
    depth,
    span,
    tensors,
    DECODE: tl.constexpr,
    SETTINGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    n, part = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None], tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[None, :]
    total = tl.zeros((WIDTH, _ROWS), tl.float32)  # transposed, as the weight is
    for top in range(part * span, tl.minimum((part + 1) * span, depth), _RUN):
        k = top + tl.arange(0, _RUN)[:, None]
        values = tl.load(x + row * stride + k, (row < rows) & (k < depth), other=0)
        tile = DECODE(n, tl.cast(top, tl.int32), width, depth, *tl.tuple(SETTINGS), *tensors)
        total = tl.dot(tile.to(values.dtype), values, total, "ieee")
    tl.store(sums + (part * rows + row) * width + n, total, (row < rows) & (n < width))


def dequantize(out: Tensor, weight: Any) -> Tensor:
    _launch_dequantize(out, weight, 1, None, None, None)
    return out


def dequantize_stack(out: Tensor, weight: Any, first: int, offsets: Tensor) -> Tensor:
    strides = tuple([tensor.stride(0) for tensor in weight.tensors])
    _launch_dequantize(out, weight, len(out), strides, first, offsets)
    return out


def multiply(x: Tensor, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Split-K: the outputs alone would give too few programs. There are no atomics, so that runs repeat exactly."""
    (rows, depth), width, decoder = x.shape, weight.out_features, _DECODERS[weight.name](weight)
    columns = cdiv(width, decoder.width)
    span = max(4, cdiv(cdiv(depth, _RUN.value) * columns, _PROGRAMS)) * _RUN.value
    grid = columns, cdiv(depth, span), cdiv(rows, _ROWS.value)
    sums = x.new_empty(grid[1], rows, width, dtype=torch.float32)
    inputs = x, x.stride(0), rows, width, depth, span, tuple(weight.tensors)
    _multiply_kernel[grid](sums, *inputs, decoder.decode, decoder.settings, decoder.width, num_warps=decoder.warps)
    return (sums.sum(0) if bias is None else sums.sum(0).add_(bias)).to(dtype)


def _launch_dequantize(out: Tensor, weight: Any, experts: int, *stack: Any) -> None:
    (lines, length), decoder = out.shape[-2:], _DECODERS[weight.name](weight)
    if weight.is_input_major:
        programs = cdiv(length, decoder.runs) * cdiv(lines, _RUN.value)
    else:
        if length % _RUN.value:  # then runs cross the rows, which lie end to end
            lines, length = 1, lines * length
        programs = cdiv(lines * cdiv(length, _RUN.value), decoder.runs)
    constants = decoder.decode, decoder.settings, weight.is_input_major, decoder.runs
    _dequantize_kernel[programs, experts](out, out.stride(), lines, length, tuple(weight.tensors), *stack, *constants)
