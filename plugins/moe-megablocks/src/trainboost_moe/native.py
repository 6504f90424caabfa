"""The float32 CPU path, and the launcher of the CUDA routing. Each has the signature of its reference in ops/.

The CPU takes one expert at a time, so that its rows stay in cache from the gather to the scatter.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainboost.kit.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_moe", "cpu_kernels")
CUDA_LIBRARY = NativeLibrary("trainboost_moe", "cuda_kernels")
FEW_ROWS = 128
"""Up to this many rows for an expert, csrc/grouped.cpp is faster than BLAS."""


def product(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    flow: str,
    weight: Any,
    bias: Tensor | None = None,
    thin: Tensor | None = None,
    wide: Tensor | None = None,
    scales: Tensor | None = None,
    gate: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    width, tokens = weight.shape[1], order // top_k
    out = x.new_zeros(len(order) // top_k, width) if flow == "scatter" else x.new_empty(len(order), width)

    def in_one_call(weights: Tensor, experts: slice) -> None:
        ends = tokens if flow == "gather" else None, tokens if flow == "scatter" else None
        bounds = offsets[experts.start : experts.stop + 1]
        sums = None if bias is None else bias[experts], scales, thin
        factors = _strided(None if wide is None else wide[experts])
        LIBRARY.call(
            "grouped_product",
            out,
            x,
            x.stride(0),
            *ends,
            bounds,
            len(weights),
            width,
            *sums,
            *_strided(weights),
            *factors,
        )

    def in_blas(expert: int, span: slice) -> None:
        rows = x.index_select(0, tokens[span]) if flow == "gather" else x[span]
        part = x.new_empty(len(rows), width) if flow == "scatter" else out[span]
        torch.mm(rows, weight[expert].t(), out=part)
        if bias is not None:
            part += bias[expert]
        if thin is not None and wide is not None:
            part.addmm_(thin[span], wide[expert].t())
        if flow == "scatter":
            LIBRARY.call("add_rows", out, part, tokens[span], None if scales is None else scales[span], *part.shape)

    if isinstance(weight, Tensor) and len(order) <= FEW_ROWS * len(weight):
        in_one_call(weight, slice(0, len(weight)))
    else:
        for expert, span in _spans(offsets):
            if span.stop - span.start > FEW_ROWS:
                in_blas(expert, span)
            elif span.stop > span.start:
                in_one_call(weight[expert][None], slice(expert, expert + 1))
    if gate is None:
        return out
    gated = x.new_empty(len(out), width // 2)
    LIBRARY.call("gate_forward", gated, out, *gated.shape, *gate)
    return out, gated


def outer(
    x: Tensor, order: Tensor, offsets: Tensor, top_k: int, flow: str, out: Tensor, other: Tensor, scale: float = 1.0
) -> Tensor:
    tokens, result = order // top_k, out if 1 in out.stride()[1:] and scale == 1 else x.new_empty(out.shape)
    for expert, span in _spans(offsets):
        torch.mm(other[span].t(), x.index_select(0, tokens[span]) if flow == "gather" else x[span], out=result[expert])
    return out if result is out else torch.mul(result, scale, out=out)


def gate_backward(grad: Tensor, both: Tensor, scales: Tensor, order: Tensor, gate: Any, again: bool) -> tuple[Any, ...]:
    found = torch.empty_like(grad), torch.empty_like(both), torch.empty_like(scales)
    LIBRARY.call("gate_backward", *found, grad, both, scales, *grad.shape, *gate)
    return found[0] if again else None, found[1], torch.empty_like(scales).index_put_((order,), found[2])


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


def _strided(weights: Tensor | None) -> tuple[Any, ...]:
    return (None, 0, 0, 0, 0) if weights is None else (weights, *weights.stride(), weights.shape[2])


def _spans(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*bounds) for bounds in pairwise(offsets.tolist()))
