"""Stands in for torch's FlashAttention-2 on packed documents, with the real op's limits."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainboost_devtools.pretend_gpu.installing import State
from trainboost_devtools.pretend_gpu.ops import stand_in


def _check(tensors: tuple[Tensor, ...], starts: tuple[Tensor, ...], longest: tuple[int, ...]) -> None:
    if starts[0] is None:
        raise NotImplementedError("The simulated GPU's flash attention takes only packed documents.")
    if State.machine.capability < 80:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if {each.dtype for each in tensors} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only supports fp16 and bf16.")
    width = tensors[0].shape[-1]
    if width % 8 or width > 256 or any(each.stride(-1) != 1 or each.shape[-1] != width for each in tensors):
        raise RuntimeError("FlashAttention needs one contiguous head size that is a multiple of 8, and at most 256.")
    if any(each.dtype != torch.int32 or each.diff().max() > most for each, most in zip(starts, longest, strict=True)):
        raise RuntimeError("FlashAttention needs int32 starts, and a length that no document exceeds.")


def _documents(query_starts: Tensor, key_starts: Tensor) -> Iterator[tuple[slice, slice]]:
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.float().transpose(0, 1).repeat_interleave(heads // rows.shape[1], 0)


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]


def _scores(query: Tensor, key: Tensor, is_causal: bool, options: dict[str, Any]) -> Tensor:
    """The last query lines up with the last key."""
    scores = query @ key.mT * _scale(query, options)
    distance = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
    left, right = options.get("window_size_left"), 0 if is_causal else options.get("window_size_right")
    for reach, offsets in ((left, distance), (right, -distance)):
        if reach is not None and reach >= 0:
            scores = scores.masked_fill(offsets > reach, -torch.inf)
    return scores


def _kept(weights: Tensor, dropout: float, generator: torch.Generator) -> Tensor | float:
    """Dropout's factor for each weight. Backward draws the same, from the seed that forward returns."""
    return (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1.0


def _forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    starts, longest, dropout, is_causal = args[:2], args[2:4], args[4], args[5]
    _check((query, key, value), starts, longest)
    heads, seed = query.shape[1], int(torch.randint(1 << 62, ())) if dropout else 0
    generator = torch.Generator().manual_seed(seed)
    out, log_sums = torch.full_like(query, torch.nan), torch.full((heads, len(query)), torch.nan)
    for queries, keys in _documents(*starts):
        scores = _scores(_by_head(query[queries], heads), _by_head(key[keys], heads), is_causal, options)
        log_sums[:, queries] = scores.logsumexp(-1)
        weights = scores.softmax(-1) * _kept(scores, dropout, generator)
        out[queries] = (weights @ _by_head(value[keys], heads)).transpose(0, 1)
    state, unused = torch.tensor([seed, 0], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, log_sums, state, unused, query.new_empty(0)


def _backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    starts, longest, dropout, is_causal = args[:2], args[2:4], args[4], args[5]
    _check((query, key, value, out, upstream.contiguous()), starts, longest)
    heads, generator = query.shape[1], torch.Generator().manual_seed(args[6].tolist()[0] if dropout else 0)
    query_grad, key_grad, value_grad = (torch.full_like(each, torch.nan) for each in (query, key, value))
    for queries, keys in _documents(*starts):
        q, o, up = (_by_head(each[queries], heads) for each in (query, out, upstream))
        k, v = (_by_head(each[keys], heads) for each in (key, value))
        weights = (_scores(q, k, is_causal, options) - log_sums[:, queries, None]).exp()
        kept = _kept(weights, dropout, generator)
        score_grad = weights * (kept * (up @ v.mT) - (up * o).sum(-1, keepdim=True)) * _scale(query, options)
        query_grad[queries] = (score_grad @ k).transpose(0, 1)
        for target, grad in ((key_grad, score_grad.mT @ q), (value_grad, (kept * weights).mT @ up)):
            target[keys] = grad.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return query_grad, key_grad, value_grad


def install() -> None:
    stand_in("_flash_attention_forward", _forward)
    stand_in("_flash_attention_backward", _backward)
