"""Stands in for ATen ops that only a GPU has."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainboost_devtools.pretend_gpu.counts import note_launch
from trainboost_devtools.pretend_gpu.graphs import record
from trainboost_devtools.pretend_gpu.installing import State
from trainboost_devtools.pretend_gpu.runtime import host_view

_LIBRARY = torch.library.Library("aten", "IMPL")


def stand_in(op: str, function: Callable[..., Any]) -> None:
    """Make `function`, which takes and gives CPU tensors, the CUDA kernel of an ATen op. It counts as one launch."""

    def compute(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return function(*args, **kwargs)

    def replay(args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        for output, result in zip(tree_leaves(outputs), tree_leaves(compute(args, kwargs)), strict=True):
            if isinstance(output, Tensor):
                output.copy_(result)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        device, *others = {each.device for each in tree_leaves((args, kwargs)) if _has_elements(each)} or {
            args[0].device
        }
        if others:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and {others[0]}")
        note_launch(f"aten::{op.partition('.')[0]}")
        if State.library.pretend_runs_now():
            result = compute(*tree_map(host_view, (args, kwargs)))
            return kwargs["out"] if "out" in kwargs else tree_map_only(Tensor, partial(_upload, device=device), result)
        with torch.random.fork_rng([]):  # a capture draws nothing
            shapes = compute(*tree_map_only(Tensor, torch.ops.pretend.zeroed, (args, kwargs)))
        outputs = (
            kwargs["out"]
            if "out" in kwargs
            else tree_map_only(Tensor, partial(torch.empty_like, device=device), shapes)
        )
        record(f"aten::{op}", replay, args, kwargs, outputs)
        return outputs

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        _LIBRARY.impl(op, kernel, "CUDA", allow_override=True)


def _has_elements(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.numel() > 0


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    result = torch.empty_like(tensor, device=device)
    host_view(result).copy_(tensor)
    return result


def _product(left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    return _add_product(torch.zeros(()), left, right, dtype, out=out)


def _add_product(
    start: Tensor,
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    if left.dtype != right.dtype or dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    result = torch.addmm(start.float(), left.float(), right.float(), beta=beta, alpha=alpha)
    return result.to(dtype) if out is None else out.copy_(result)


def _histogram(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return values.double().histc(bins, min, max).to(values.dtype)  # the CPU's takes no integers


def _softmax(function: Callable[..., Tensor], x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return function(x.float() if half_to_float else x, dim, False)  # the CPU's can't widen


def _softmax_backward(function: Callable[..., Tensor], grad: Tensor, out: Tensor, dim: int, dtype: Any) -> Tensor:
    return function(grad, out, dim, grad.dtype).to(dtype)


def install() -> None:
    for op in ("_softmax", "_log_softmax"):
        stand_in(op, partial(_softmax, getattr(torch, op)))
        stand_in(f"{op}_backward_data", partial(_softmax_backward, getattr(torch, f"{op}_backward_data")))
    for overload in ("dtype", "dtype_out"):
        stand_in(f"mm.{overload}", _product)
        stand_in(f"addmm.{overload}", _add_product)
    stand_in("histc", _histogram)
    for op in ("convolution", "convolution_backward"):  # they would choose among CUDA's own kernels
        stand_in(op, getattr(torch.ops.aten, op).default)
