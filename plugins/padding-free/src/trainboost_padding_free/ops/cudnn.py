"""cuDNN's attention, which stock SDPA uses on Hopper: on equal rows as a batch, and otherwise on each document.

cuDNN builds a plan for each new shape, so a document's length is rounded up. The tokens after it serve as padding,
since causal attention never looks ahead. torch's variable-length cuDNN call builds a plan every time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainboost_kit.compat.torch import cudnn_attention, cudnn_attention_backward
from trainboost_padding_free.ops.backend import LayerSpec, from_library
from trainboost_padding_free.ops.flash import unused_seed
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

_NO_WEIGHT = 1e30  # the log-sum-exp of a query that only pads a row
_MIN_LENGTH = 512  # of equal rows. Each call takes host time, so other documents must be longer.
_MAX_WASTE = 1.25


class _Call(NamedTuple):
    rows: int
    length: int
    query_start: int
    """Where the first row's queries would begin, if the prefix had queries."""
    key_start: int
    prefix: int
    keys: int


def has_equal_rows(spans: Spans) -> bool:
    return len(spans.key_lengths) > 1 and spans.queries == spans.max_keys * len(spans.key_lengths)


def rounded(length: int) -> int:
    """The length rounded up to one of sixteen lengths between two powers of two."""
    step = max(256, 1 << length.bit_length() >> 5)
    return -(-length // step) * step


def is_worth_timing(spans: Spans) -> bool:
    """Even timing costs a plan for each length, so documents must be long, and gain little work by rounding."""
    if has_equal_rows(spans):
        return spans.max_keys >= _MIN_LENGTH
    is_long = spans.queries >= _MIN_LENGTH * (4 * len(spans.key_lengths) - 2)
    return is_long and sum(rounded(keys) ** 2 for keys in spans.key_lengths) <= _MAX_WASTE * spans.work


def _calls(spans: Spans) -> list[_Call]:
    if has_equal_rows(spans):  # such batches come from data of one length, so their shape comes again
        return [_Call(len(spans.key_lengths), spans.max_keys, 0, 0, 0, spans.max_keys)]
    return [
        _Call(1, rounded(keys), query_end - keys, key_start, keys - queries, keys)
        for ((_, query_end), (key_start, _)), queries, keys in zip(
            spans.bounds, spans.query_lengths, spans.key_lengths, strict=True
        )
    ]


def _rows(x: Tensor, start: int, call: _Call) -> Tensor:
    """`[rows, heads, length, width]`, which is a view unless it overruns the tensor."""
    end = start + call.rows * call.length
    part = x[max(0, start) : end]
    if start < 0 or end > x.shape[0]:
        part = functional.pad(part, (0, 0, 0, 0, max(0, -start), max(0, end - x.shape[0])))
    return part.unflatten(0, (call.rows, call.length)).transpose(1, 2)


def _inputs(query: Tensor, key: Tensor, value: Tensor, call: _Call) -> tuple[Tensor, Tensor, Tensor]:
    return _rows(query, call.query_start, call), _rows(key, call.key_start, call), _rows(value, call.key_start, call)


def _tokens(rows: Tensor, first: int, call: _Call) -> Tensor:
    return rows.transpose(1, 2)[:, first : call.keys].flatten(0, 1)


def _joined(parts: tuple[Tensor, ...], dimension: int = 0) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dimension)


def _forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, Tensor]:
    results = []
    for call in _calls(spans):
        arguments = *_inputs(query, key, value, call), None, True, 0.0, True
        out, lse, *_ = cudnn_attention.default(*arguments, scale=settings.scale)
        by_head = lse.flatten(2)[..., call.prefix : call.keys].transpose(0, 1).flatten(1)
        results.append((_tokens(out, call.prefix, call), by_head))
    outs, lses = zip(*results, strict=True)
    return _joined(outs), _joined(lses, 1)


def _backward(
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> Any:
    results, heads, seed = [], query.shape[1], unused_seed(query.device)
    for call in _calls(spans):
        first, queries = call.query_start + call.prefix, call.keys - call.prefix
        totals = lse.view(heads, -1)[:, first : first + call.rows * queries].unflatten(1, (call.rows, queries))
        if queries < call.length:
            totals = functional.pad(totals, (call.prefix, call.length - call.keys), value=_NO_WEIGHT)
        grad_query, grad_key, grad_value = cudnn_attention_backward.default(
            *(_rows(grad, call.query_start, call), *_inputs(query, key, value, call)),
            *(_rows(out, call.query_start, call), totals.transpose(0, 1).contiguous()[..., None]),
            *(seed, seed, None, None, None, call.length, call.length, 0.0, True),
            scale=settings.scale,
        )
        parts = (grad_query, call.prefix), (grad_key, 0), (grad_value, 0)
        results.append([_tokens(rows, start, call) for rows, start in parts])
    return tuple(map(_joined, zip(*results, strict=True)))


def _supports(spec: LayerSpec) -> bool:
    if not spec.is_half_on_cuda or spec.window or spec.has_softcap:
        return False
    shapes = (spec.heads, spec.width), (spec.key_heads, spec.width), (spec.key_heads, spec.value_width)
    with torch.inference_mode(False), torch.enable_grad():  # it takes fewer widths when it must give gradients
        query, key, value = (
            torch.empty(1, heads, 256, width, dtype=spec.dtype, device=spec.device, requires_grad=True)
            for heads, width in shapes
        )
        cuda = torch.backends.cuda
        try:
            return cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True))
        except RuntimeError:  # the library doesn't load
            return False


CUDNN = from_library("cudnn", _supports, _forward, _backward)
