"""Launchers for the CPU kernels in csrc/."""

import struct
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary
from trainboost_kit.kernels.tensors import cast
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_SOURCES, Spans

LIBRARY = NativeLibrary("trainboost_padding_free", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))
_SETTINGS = struct.Struct("7q3f4x")  # as in csrc/attention.cpp


def _by_token(*tensors: Tensor) -> list[Tensor]:
    """The op has packed each token's heads, so these are views."""
    return [tensor.flatten(1) for tensor in tensors]


def _options(settings: Settings) -> tuple[int, float, float]:
    return settings.window or 0, settings.scale, settings.softcap or 0.0


def _parts(query: Tensor, key: Tensor) -> int:
    """How many tasks share a key head. Each has its own gradient for the keys, so no more than the threads need."""
    return min(query.shape[1] // key.shape[1], 3 * (torch.get_num_threads() - 1) // key.shape[1] + 1)


def _problem(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Any, ...]:
    bias = None if settings.bias is None else settings.bias.float().contiguous()
    seed, (window, *floats) = 0 if settings.seed is None else int(settings.seed), _options(settings)
    sizes = len(spans.key_lengths), *query.shape[1:], window
    switches = settings.is_causal, _parts(query, key), seed
    tables = *spans.starts(query.device, torch.long), spans.section(KEY_SOURCES, query.device)
    return [*_by_token(query, key, value), bias], *tables, _SETTINGS.pack(*sizes, *switches, *floats, settings.dropout)


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    out, lse = query.new_empty(tokens, heads, value.shape[2]), query.new_empty(heads * tokens, dtype=torch.float32)
    sinks = None if settings.sinks is None else settings.sinks.float()
    LIBRARY.call("attention_forward", out.flatten(1), lse, sinks, *_problem(query, key, value, spans, settings))
    return out, lse


def backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    settings: Settings,
    grad_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A shared key gets the sum of its documents' gradients."""
    grad_query, parts = query.new_empty(query.shape), _parts(query, key)
    by_part = [each.new_empty(parts * len(each), *each.shape[1:], dtype=torch.float32) for each in (key, value)]
    tensors = [*_by_token(grad_query, *by_part), grad_bias], *_by_token(grad, out), lse
    LIBRARY.call("attention_backward", *tensors, *_problem(query, key, value, spans, settings))
    return grad_query, cast(by_part[0][: len(key)], key.dtype), cast(by_part[1][: len(key)], key.dtype)
