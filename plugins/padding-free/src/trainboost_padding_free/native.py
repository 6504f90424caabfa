"""Launchers for the float32 CPU kernels in csrc/."""

import torch
from torch import Tensor

from trainboost.kit.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_padding_free", "cpu_kernels")


def _problem(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float, softcap: float | None
) -> tuple[Tensor | int | float, ...]:
    tensors = query.contiguous(), key.contiguous(), value.contiguous(), *starts.contiguous()
    return *tensors, starts.shape[1] - 1, query.shape[1], *key.shape[1:], window or 0, scale, softcap or 0.0


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    outputs = query.new_empty(query.shape), query.new_empty(query.shape[:2])
    LIBRARY.call("attention_forward", *outputs, *_problem(query, key, value, starts, window, scale, softcap))
    return outputs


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
    by_head = [key.new_empty(keys, key_heads, query.shape[1] // key_heads, width) for _ in range(2)]
    problem = _problem(query, key, value, starts, window, scale, softcap)
    LIBRARY.call("attention_backward", grad_query, *by_head, grad.contiguous(), out, log_total, *problem)
    return grad_query, torch.sum(by_head[0], 2), torch.sum(by_head[1], 2)
