"""Launchers for the CPU kernels in csrc/."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary, contiguous_matrices
from trainboost_kit.kernels.tensors import cast
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_SOURCES, Spans

LIBRARY = NativeLibrary("trainboost_padding_free", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))


def _by_token(*tensors: Tensor) -> list[Tensor]:
    """The op has packed each token's heads, so these are views."""
    return [tensor.flatten(1) for tensor in tensors]


def _options(settings: Settings) -> tuple[int, float, float]:
    return settings.window or 0, settings.scale, settings.softcap or 0.0


def _common_arguments(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Any, ...]:
    tables = *spans.starts(query.device, torch.long), spans.section(KEY_SOURCES, query.device)
    return _by_token(query, key, value), *tables, len(spans.key_lengths), *query.shape[1:], *_options(settings)


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, Tensor]:
    out, lse = query.new_empty(query.shape), query.new_empty(query.shape[:2].numel(), dtype=torch.float32)
    LIBRARY.call("attention_forward", out.flatten(1), lse, *_common_arguments(query, key, value, spans, settings))
    return out, lse


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """A shared key gets the sum of its documents' gradients."""
    keys, key_heads, width = key.shape
    grad_query = query.new_empty(query.shape)
    shape = keys, key_heads, query.shape[1] // key_heads, width
    by_head = [key.new_empty(shape, dtype=torch.float32) for _ in range(2)]
    tensors = _by_token(grad_query, *by_head), *_by_token(grad, out), lse
    LIBRARY.call("attention_backward", *tensors, *_common_arguments(query, key, value, spans, settings))
    grad_key, grad_value = (cast(each.sum(2) if shape[2] > 1 else each[:, :, 0], key.dtype) for each in by_head)
    return grad_query, grad_key, grad_value


def attend_new_tokens(
    query: Tensor,
    prompt: tuple[Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    slots: Tensor,
    runs: Tensor,
    steps: Tensor,
    settings: Settings,
) -> Tensor:
    rows, heads, width = query.shape
    key_heads = prompt[0].shape[1] // width
    out = query.new_empty(rows, heads, prompt[1].shape[1] // key_heads)
    sinks = None if settings.sinks is None else settings.sinks.float()
    tables = slots, runs, sinks, runs.shape[1], own[0].shape[1], int(steps)
    matrices = contiguous_matrices((out, query, *prompt, *own))
    LIBRARY.call("attend_new_tokens", matrices, *tables, heads, key_heads, *_options(settings))
    return out
