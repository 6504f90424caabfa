"""Stands in for torch's memory-efficient attention on packed documents, and for its cuDNN attention on rows."""

from typing import Any

import torch
from torch import Tensor

from trainboost_devtools.pretend_gpu.flash import _documents, _scores
from trainboost_devtools.pretend_gpu.installing import State
from trainboost_devtools.pretend_gpu.ops import stand_in

_FROM_BOTTOM_RIGHT = 2


def _both_ways(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], saved: tuple[Tensor, ...] = ()
) -> list[Tensor]:
    """On `[heads, tokens, width]`: the output and log-sums, or with those and a gradient, the inputs' gradients."""
    group, dtype = len(query) // len(key), query.dtype
    q, k, v = query.float(), key.float().repeat_interleave(group, 0), value.float().repeat_interleave(group, 0)
    scores = _scores(q, k, True, options)
    if not saved:
        return [(scores.softmax(-1) @ v).to(dtype), scores.logsumexp(-1)]
    out, log_sums, upstream = (each.float() for each in saved)
    weights = (scores - log_sums[..., None]).exp()
    grad = weights * (upstream @ v.mT - (upstream * out).sum(-1, keepdim=True)) * options["scale"]
    by_group = [each.unflatten(0, (-1, group)).sum(1) for each in (grad.mT @ q, weights.mT @ upstream)]
    return [each.to(dtype) for each in (grad @ k, *by_group)]


def _efficient(
    inputs: tuple[Tensor, ...], bounds: tuple[Any, ...], options: dict[str, Any], saved: tuple[Tensor, ...] = ()
) -> list[Tensor]:
    query_starts, key_starts, most_queries, dropout, mask_type = bounds
    if dropout or mask_type != _FROM_BOTTOM_RIGHT:
        raise NotImplementedError("The simulated GPU's memory-efficient attention is causal, and takes no dropout.")
    if len({each.shape[2] for each in inputs}) > 1 or {query_starts.dtype, key_starts.dtype} != {torch.int32}:
        raise RuntimeError("Memory-efficient attention needs as many key heads as query heads, and int32 starts.")
    window, length = options.get("window_size"), -(-most_queries // 32) * 32
    options = {"scale": options["scale"], "window_size_left": window and window - 1}
    query, _, value = inputs
    # A token outside every document stays unwritten.
    if saved:
        results = [torch.full_like(each[0], torch.nan) for each in inputs]
    else:
        out = query.new_full((*query.shape[1:3], value.shape[3]), torch.nan)
        results = [out, torch.full((len(query_starts) - 1, query.shape[2], length), torch.inf)]
    for index, (queries, keys) in enumerate(_documents(query_starts, key_starts)):
        parts = queries, keys, keys
        q, k, v = (x[0, part].transpose(0, 1) for x, part in zip(inputs, parts, strict=True))
        if saved:
            out, upstream = (x[0, queries].transpose(0, 1) for x in saved[::2])
            found = _both_ways(q, k, v, options, (out, saved[1][index, :, : q.shape[1]], upstream))
            for result, part, gradient in zip(results, parts, found, strict=True):
                result[part] = gradient.transpose(0, 1)
        else:
            out, log_sums = _both_ways(q, k, v, options)
            results[0][queries], results[1][index, :, : q.shape[1]] = out.transpose(0, 1), log_sums
    return results


def _efficient_forward(*args: Any, **options: Any) -> tuple[Any, ...]:
    out, log_sums = _efficient(args[:3], (*args[4:7], *args[8:10]), options)
    return out[None], log_sums, *torch.zeros(2, dtype=torch.long), *args[6:8]


def _efficient_backward(upstream: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradients = _efficient(args[:3], (*args[5:8], args[10], args[13]), options, (args[4], args[9], upstream))
    return *(each[None] for each in gradients), upstream.new_empty(0)


def _cudnn(
    inputs: tuple[Tensor, ...], dropout: float, is_causal: bool, options: dict[str, Any], *saved: Tensor
) -> list[Tensor]:
    if dropout or not is_causal or inputs[0].shape[2] != inputs[1].shape[2]:
        raise NotImplementedError("The simulated GPU's cuDNN attention is causal on whole rows, and takes no dropout.")
    rows = [
        _both_ways(query, key, value, options, tuple(each[row] for each in saved))
        for row, (query, key, value) in enumerate(zip(*inputs, strict=True))
    ]
    return [torch.stack(parts) for parts in zip(*rows, strict=True)]


def _cudnn_forward(*args: Any, **options: Any) -> tuple[Any, ...]:
    out, log_sums = _cudnn(args[:3], args[5], args[6], options)
    nothing, length = out.new_empty(0), out.shape[2]
    return out, log_sums[..., None], nothing, nothing, length, length, *torch.zeros(2, dtype=torch.long), nothing


def _cudnn_backward(upstream: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    return tuple(_cudnn(args[:3], args[12], args[13], options, args[3], args[4][..., 0], upstream))


def _can_use_efficient(call: Any, debug: bool = False) -> bool:
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] if State.machine.capability >= 80 else [])]
    return call.query.is_cuda and call.query.dtype in dtypes and call.query.shape[-1] % 8 == 0


def _can_use_cudnn(call: Any, debug: bool = False) -> bool:
    fits = all(each.shape[-1] % 8 == 0 and each.shape[-1] <= 128 for each in (call.query, call.value))
    return fits and call.query.is_cuda and call.query.dtype.itemsize == 2 and State.machine.capability >= 80


def install() -> None:
    stand_in("_efficient_attention_forward", _efficient_forward)
    stand_in("_efficient_attention_backward", _efficient_backward)
    stand_in("_scaled_dot_product_cudnn_attention", _cudnn_forward)
    stand_in("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward)
    vars(torch.backends.cuda).update(
        can_use_efficient_attention=_can_use_efficient, can_use_cudnn_attention=_can_use_cudnn
    )
