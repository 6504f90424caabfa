"""Launchers for the CPU kernels in csrc/."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary
from trainboost_kit.kernels.ops import cast, unit_stride

LIBRARY = NativeLibrary("trainboost_padding_free", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [unit_stride(tensor.flatten(1)) for tensor in tensors]


def _problem(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float, softcap: float | None
) -> tuple[Any, ...]:
    sizes = starts.shape[1] - 1, *query.shape[1:]
    return _by_token(query, key, value), *starts.contiguous(), *sizes, window or 0, scale, softcap or 0.0


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    out, log_total = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
    problem = _problem(query, key, value, starts, window, scale, softcap)
    LIBRARY.call("attention_forward", _by_token(out), log_total, *problem)
    return out, log_total


def attention_backward(
    grad: Tensor,
    out: Tensor,
    log_total: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    keys, key_heads, width = key.shape
    grad_query = query.new_empty(query.shape)
    shape = keys, key_heads, query.shape[1] // key_heads, width
    by_head = [key.new_empty(shape, dtype=torch.float32) for _ in range(2)]
    tensors = _by_token(grad_query, *by_head), _by_token(grad), _by_token(out), log_total
    LIBRARY.call("attention_backward", *tensors, *_problem(query, key, value, starts, window, scale, softcap))
    grad_key, grad_value = (cast(each.sum(2) if shape[2] > 1 else each[:, :, 0], key.dtype) for each in by_head)
    return grad_query, grad_key, grad_value
