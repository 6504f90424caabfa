"""The CPU path, and the launcher of the CUDA routing. Each has the signature of its reference in ops/.

The CPU takes one expert at a time, so that its rows stay in cache from the gather to the scatter.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels import int16
from trainboost_kit.kernels.native import NativeLibrary
from trainboost_kit.kernels.tensors import matmul, unit_stride, uses_int16
from trainboost_moe.operands import Epilogue, Groups

LIBRARY = NativeLibrary("trainboost_moe", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))
CUDA_LIBRARY = NativeLibrary("trainboost_moe", "cuda_kernels")
FEW_ROWS = 128
"""Up to this many rows for an expert, csrc/grouped.cpp is faster than BLAS. With int16, dense ones may have any."""
LOW_RANK = 64
"""As is its weight gradient, up to this rank."""
FEW_PACKED_ROWS = 16
"""Up to this many, or with int16, a packed expert is faster if it is never written out dense."""


def product(x: Tensor, groups: Groups, weight: Any, epilogue: Epilogue) -> Tensor | tuple[Tensor, Tensor]:
    (order, offsets, top_k, flow), (bias, low_rank, factor, scales, gate) = groups, epilogue
    width, tokens = weight.shape[1], order // top_k
    is_packed = not isinstance(weight, Tensor) and weight.is_in_memory
    x, multiply = unit_stride(x), _int16_product(x)
    bias, low_rank = (each if each is None else unit_stride(each) for each in (bias, low_rank))
    scales = None if scales is None else scales.float()
    if flow == "scatter":
        out = x.new_zeros(len(order) // top_k, width, dtype=torch.float32)
    else:
        out = x.new_empty(len(order), width)

    def with_kernel(weights: Tensor, experts: slice) -> None:
        ends = tokens if flow == "gather" else None, tokens if flow == "scatter" else None
        bounds = offsets[experts.start : experts.stop + 1]
        sums = None if bias is None else bias[experts], scales, low_rank
        operands = *_operand(weights), *_operand(None if factor is None else factor[experts])
        LIBRARY.call("grouped_product", out, x, *ends, bounds, len(weights), *sums, *operands, multiply)

    def with_matmul(expert: int, span: slice) -> None:
        addend = None if bias is None else bias[expert]
        if low_rank is not None and factor is not None:
            addend = matmul(low_rank[span].float(), factor[expert].t(), addend)
        rows, target = groups.sorted_rows(x, span), None if flow == "scatter" else out[span]
        if is_packed:
            part = weight.multiply(rows, expert)
            part = part if addend is None else part.add_(addend)
            part = part if target is None else target.copy_(part)
        else:
            part = matmul(rows, weight[expert].t(), addend, target)
        if flow == "scatter":
            weights = None if scales is None else scales[span]
            LIBRARY.call("add_rows", out, part.float(), tokens[span], weights, *part.shape)

    if isinstance(weight, Tensor) and (multiply or len(order) <= FEW_ROWS * len(weight)):
        with_kernel(weight, slice(0, len(weight)))
    else:
        for expert, span in _spans(offsets):
            if not (count := span.stop - span.start):
                continue
            if count > FEW_ROWS or (is_packed and (multiply or count <= FEW_PACKED_ROWS)):
                with_matmul(expert, span)
            else:
                with_kernel(weight[expert][None], slice(expert, expert + 1))
    if gate is None:
        return out.to(x.dtype)
    gated = x.new_empty(len(out), width // 2)
    LIBRARY.call("gate_forward", gated, out, *gate)
    return out, gated


def weight_grad(x: Tensor, groups: Groups, out: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
    tokens, result = groups.order // groups.top_k, out if 1 in out.stride()[1:] else out.new_empty(out.shape)
    if (multiply := _int16_product(x)) or other.shape[1] <= LOW_RANK:
        first, is_as_indexed, step = _operand(result)
        left, right = (unit_stride(other), None), (unit_stride(x), tokens if groups.flow == "gather" else None)
        sides = (*left, *right) if is_as_indexed else (*right, *left)
        LIBRARY.call("grouped_weight_grad", first, step, *sides, groups.offsets, len(out), scale, multiply)
    else:
        for expert, span in _spans(groups.offsets):
            matmul(other[span].t().to(out.dtype), groups.sorted_rows(x, span), out=result[expert], scale=scale)
    return out if result is out else out.copy_(result)


def gate_backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, order: Tensor, gate: Any, needs_hidden: bool
) -> tuple[Any, ...]:
    out, grad_gate_up = torch.empty_like(grad), torch.empty_like(gate_up)
    grad_scales = grad.new_empty(len(grad), dtype=torch.float32)
    LIBRARY.call("gate_backward", out, grad_gate_up, grad_scales, grad, gate_up, scales.float(), *gate)
    grad_weights = torch.empty_like(scales).index_put_((order,), grad_scales.to(scales.dtype))
    return out if needs_hidden else None, grad_gate_up, grad_weights


def route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    order, offsets = (choices.new_empty(count, dtype=torch.int32) for count in (len(choices), experts + 1))
    size = torch.zeros((), dtype=torch.int64, device="cpu")
    with torch.cuda.device(choices.device):
        arguments = order, offsets, choices, len(choices), experts, torch.cuda.current_stream().cuda_stream
        # With no scratch memory, it only says how much it needs.
        status = CUDA_LIBRARY.call("route", None, size, *arguments)
        status = status or CUDA_LIBRARY.call("route", choices.new_empty(int(size), dtype=torch.uint8), size, *arguments)
    if status:
        raise RuntimeError(f"CUDA error {status}")
    return order, offsets


def _int16_product(x: Tensor) -> int | None:
    return int16.address() if uses_int16(x.dtype, x.device) else None


def _operand(weights: Tensor | None) -> tuple[Tensor | None, bool, int]:
    """The first expert's matrix as it is stored, whether that is `[outputs, inputs]`, and the experts' stride."""
    if weights is None:
        return None, False, 0
    if 1 not in weights.stride()[1:]:
        weights = weights.contiguous()
    is_transposed = weights.stride(2) == 1
    return weights[0] if is_transposed else weights[0].t(), is_transposed, weights.stride(0)


def _spans(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*bounds) for bounds in pairwise(offsets.tolist()))
