"""Attention within documents, on the best back end for its tensors. None of them keeps its scores. With

    S = softcap tanh((scale Q K^T + bias) / softcap)       P = softmax(S)       O = P V

the backward pass recomputes P from each row's log-sum-exp, and then:

    dV = P^T dO       dS = P (dO V^T - rowsum(dO O)) (1 - (S / softcap)^2)

    dQ = scale dS K       dK = scale dS^T Q       dbias = the sum of the documents' dS
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.contracts.recomputation import is_remembering, remembered
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import product_dtype, widen
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_padding_free.ops import choice, own
from trainboost_padding_free.ops.backend import AttentionBackend, LayerSpec
from trainboost_padding_free.ops.groups import in_groups
from trainboost_padding_free.ops.reference import per_document
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

MAX_MASKED_KEYS = 1024
"""In a longer document, nothing may grow with the square of its length."""


class _Call:
    """The chosen back end and its arguments. Being no structure, it passes through the op at no cost."""

    def __init__(self, backend: AttentionBackend, spans: Spans, settings: Settings) -> None:
        self.backend, self.spans, self.settings = backend, spans, settings


class _Request(NamedTuple):
    """What compiled code passes instead, so that its graph holds no length and no choice of back end."""

    table: Tensor
    settings: Settings
    name: str | None
    inputs: tuple[Tensor, Tensor, Tensor]
    """The op's own query, key and value, detached. A library op can save those only as its arguments."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings, name: str | None = None
) -> Tensor:
    """In transformers' shapes: from `[1, heads, tokens, width]` to `[1, tokens, heads, width]`.

    `name` asks for a back end. The one that runs is noted in `spans.ran`.
    """
    dtype = product_dtype(value)
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if torch.compiler.is_compiling():
        inputs = query.detach(), key.detach(), value.detach()
        request = _Request(spans.host_table, _seeded(settings)._replace(sinks=None, bias=None), name, inputs)
        return _document_attention(query, key, value, settings.sinks, settings.bias, request)
    backend = _choose(query, key, value, spans, settings, name)
    is_library_dropout = backend.is_library and settings.dropout > 0
    if _needs_own_gradient(spans, settings) if backend is own.REFERENCE else not is_library_dropout:
        call = _Call(backend, spans, _seeded(settings))
        return _document_attention(query, key, value, settings.sinks, settings.bias, call)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if backend.with_dropout is None:
        return per_document(query, key, value, spans, settings)[None]
    return backend.with_dropout(query, spans.gather(key), spans.gather(value), spans, settings)[None]


def backends_that_ran(spans: Spans) -> set[str]:
    """A Triton kernel that fails its check hands over to its reference."""
    return {own.FORWARD.last_backend if each is own.TRITON else each.name for each in spans.ran.values()}


def _needs_own_gradient(spans: Spans, settings: Settings) -> bool:
    """Autograd through `per_document` would keep each document's copy of its prefix, and any masks and scores."""
    return spans.max_keys > MAX_MASKED_KEYS or is_remembering() or (spans.is_mostly_shared and not settings.dropout)


def _seeded(settings: Settings) -> Settings:
    return settings._replace(seed=torch.randint(1 << 62, (1,), device="cpu")) if settings.dropout else settings


def _choose(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings, name: str | None
) -> AttentionBackend:
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    if queries != spans.queries or keys != spans.key_rows:
        raise ValueError("The documents' lengths must add up to the number of queries, and of keys and values.")
    if batch != 1 or key.shape != (1, key_heads, keys, width):
        raise ValueError("Keys must be as wide as the queries, and as many as the values.")
    if (sinks := settings.sinks) is not None and (sinks.numel(), sinks.device) != (heads, query.device):
        raise ValueError("There must be one sink for each head, on the queries' device.")
    if (bias := settings.bias) is not None and not (
        (bias.shape[:-2], bias.device) == ((heads,), query.device)
        and bias.shape[1] >= spans.max_queries
        and bias.shape[2] >= spans.max_keys
    ):
        raise ValueError("Each head needs a bias as large as the longest document's scores, on the queries' device.")
    if not settings.is_causal and (settings.window or 0 in spans.key_lengths):
        raise ValueError("Attention that isn't causal takes no window, and needs a key in each document.")
    # Kernels assume that a row's largest product gives its largest score, and read these through pointers.
    is_readable = all(each is None or is_plain_tensor(each) for each in (sinks, bias))
    if settings.scale <= 0 or not is_readable or (sinks is not None and sinks.stride() != (1,)):
        name = own.REFERENCE.name
    options = settings.window, settings.softcap is not None, sinks is not None, settings.dropout > 0
    sizes = heads, key_heads, width, value_width
    spec = LayerSpec._make((query.device, query.dtype, *sizes, *options, settings.is_causal, bias is not None))
    backend = spans.ran[spec] = choice.choose(spec, spans) if name is None else choice.named(name, spec, spans)
    return in_groups(backend) if not backend.sums_shared_keys and spans.groups else backend


def _by_token(x: Tensor) -> Tensor:
    """`[1, heads, tokens, width]` as `[tokens, heads, width]`, which is aligned and contiguous within each token."""
    (_, heads, tokens, width), (_, head_stride, token_stride, stride) = x.shape, x.stride()
    if stride == 1 and head_stride == width and (token_stride | int(x.storage_offset())) % 8 == 0:
        return x.as_strided((tokens, heads, width), (token_stride, width, 1))
    view = x.squeeze(0).transpose(0, 1)
    return view.clone(memory_format=torch.contiguous_format) if x.storage_offset() else view.contiguous()


def _by_head(x: Tensor) -> Tensor:
    """The reverse view, in one op."""
    (tokens, heads, width), (token_stride, head_stride, stride) = x.shape, x.stride()
    return x.as_strided((1, heads, tokens, width), (tokens * token_stride, head_stride, token_stride, stride))


def _resolve(request: _Request, sinks: Tensor | None, bias: Tensor | None) -> _Call:
    """Compiled code chooses its back end only when it runs."""
    spans, settings = Spans.of(request.table), request.settings._replace(sinks=sinks, bias=bias)
    name = own.REFERENCE.name if settings.dropout and not request.inputs[0].is_cpu else request.name  # for the seed
    return _Call(_choose(*request.inputs, spans, settings, name), spans, settings)


# The size of a launch comes from the host's table, so a CUDA graph must not replay it for another batch.
@partial(Op, tags=[torch.Tag.cudagraph_unsafe])
def _document_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bias: Tensor | None, call: _Call | _Request
) -> Any:
    """It takes transformers' shapes, since each view outside it would be one more node of the graph."""
    inputs = _by_token(query), _by_token(key), _by_token(value)
    if isinstance(call, _Request):  # not remembered, since compiled code may overwrite its results
        call = _resolve(call, sinks, bias)
        out, lse = call.backend.forward(*inputs, call.spans, call.settings)
        return out.unsqueeze(0), (lse,)
    out, lse = remembered(partial(call.backend.forward, *inputs, call.spans, call.settings))
    return out.unsqueeze(0), (lse, *inputs)


@_document_attention.register_fake
def _(query: Tensor, value: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    _, heads, tokens, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(1, tokens, heads, value.shape[3]), (query.new_empty(heads * tokens, dtype=wide),)


@_document_attention.register_backward
def _(
    grad: Tensor, sinks: Any, bias: Any, call: Any, output: Tensor, saved: Any, needs_sinks: bool, needs_bias: bool
) -> Gradients:
    lse, *inputs = saved
    if isinstance(call, _Request):
        call, inputs = _resolve(call, sinks, bias), [_by_token(each) for each in call.inputs]
    backend, spans = call.backend, call.spans
    grad, out = grad.squeeze(0).contiguous(), output.squeeze(0)
    if grad.storage_offset() % 8:
        grad = grad.clone()
    grad_bias = [lse.new_zeros(bias.shape)] if needs_bias else []
    grad_query, grad_key, grad_value = backend.backward(grad, out, lse, *inputs, spans, call.settings, *grad_bias)
    if spans.shares_keys and not backend.sums_shared_keys:
        grad_key, grad_value = own.SUM_COPIES(grad_key, grad_value, spans)
    gradients: Gradients = {"query": _by_head(grad_query), "key": _by_head(grad_key), "value": _by_head(grad_value)}
    if needs_bias:
        gradients["bias"] = grad_bias[0].to(bias.dtype)
    if needs_sinks:  # dS for a key whose value is zero
        weights = (widen(sinks).view(-1, 1) - lse.view(out.shape[1], -1)).exp()
        gradients["sinks"] = -(weights * (widen(grad) * out).sum(2).T).sum(1).to(sinks.dtype).view_as(sinks)
    return gradients
