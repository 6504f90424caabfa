"""Attention for one new token in each row of a rollout. A prefix that rows share is stored once.

A row's keys are some runs of the prompts' keys, and then the `steps` keys that it has generated:

    query       [rows, heads, width]
    prompt      keys and values, each [prompt tokens, key heads * width]
    own         keys and values, each [slots, capacity, key heads * width]
    slots       [rows], int32: the slot of each row that is still running
    runs        [slots, depth, 2], int32: the start and length of each run, padded with empty ones
    steps       [rows], int64: on the device, so that a CUDA graph can replay the call
"""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Native, Triton, runs_native
from trainboost_kit.kernels.native import contiguous_matrices
from trainboost_kit.kernels.tensors import unit_stride, widen, without_autocast
from trainboost_padding_free.native import LIBRARY
from trainboost_padding_free.settings import Settings

Pair = tuple[Tensor, Tensor]


def store_new_tokens(own: Pair, new: list[Tensor], places: Tensor) -> None:
    """Copies each running row's key and value to its place among all the slots' tokens."""
    if runs_native(LIBRARY, places.device, {own[0].dtype}):
        LIBRARY.call("store_new_tokens", own, [unit_stride(each) for each in new], places)
    else:
        for stored, rows in zip(own, new, strict=True):
            stored.flatten(0, 1).index_copy_(0, places, rows)


@without_autocast
def _attend(
    query: Tensor, prompt: Pair, own: Pair, slots: Tensor, runs: Tensor, steps: Tensor, settings: Settings
) -> Tensor:
    """Every row is scored against all the prompts' keys, and masked."""
    (rows, _, width), tokens, slots = query.shape, len(prompt[0]), slots.long()
    key_heads = prompt[0].shape[1] // width
    q = widen(query).view(rows, key_heads, -1, width)
    keys, values = (widen(each).view(tokens, key_heads, -1) for each in prompt)
    written = torch.arange(capacity := own[0].shape[1], device=query.device) < steps[:, None]
    own_keys, own_values = (
        widen(each[slots]).masked_fill_(~written[..., None], 0).view(rows, capacity, key_heads, -1) for each in own
    )
    scores = torch.cat((torch.einsum("rhgw,thw->rhgt", q, keys), torch.einsum("rhgw,rthw->rhgt", q, own_keys)), -1)
    scores *= settings.scale
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    offsets = torch.arange(tokens, device=query.device) - runs[slots, :, :1]
    seen = torch.cat((((offsets >= 0) & (offsets < runs[slots, :, 1:])).any(1), written), 1)
    if settings.window is not None:  # a row's runs lie in the order of their tokens
        seen &= seen.sum(1, keepdim=True) - seen.cumsum(1) < settings.window
    scores.masked_fill_(~seen[:, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if settings.sinks is not None:
        total = torch.logaddexp(total, settings.sinks.to(total).view(key_heads, -1, 1))
    shared, fresh = (scores - total).exp().split([tokens, capacity], -1)
    out = torch.einsum("rhgt,thw->rhgw", shared, values) + torch.einsum("rhgt,rthw->rhgw", fresh, own_values)
    return out.flatten(1, 2).to(query.dtype).contiguous()


def _launch(
    query: Tensor, prompt: Pair, own: Pair, slots: Tensor, runs: Tensor, steps: Tensor, settings: Settings
) -> Tensor:
    rows, heads, width = query.shape
    key_heads = prompt[0].shape[1] // width
    out = query.new_empty(rows, heads, prompt[1].shape[1] // key_heads)
    sinks = None if settings.sinks is None else settings.sinks.float()
    tables = slots, runs, sinks, runs.shape[1], own[0].shape[1], steps
    options = settings.window or 0, settings.scale, settings.softcap or 0.0
    matrices = contiguous_matrices((out, query, *prompt, *own))
    LIBRARY.call("attend_new_tokens", matrices, *tables, heads, key_heads, *options)
    return out


def _check_arguments(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """First nested prefixes, a finished row, and a window and a cap that these rows reach.

    Then one row so long that, split among the most programs, it still wraps each one's pipeline.
    """
    query, prompt, own, slots, _, length, settings = args
    settings = settings._replace(softcap=settings.softcap and 1.5)

    def arguments(runs: list[Any], running: list[int], steps: list[int], window: int | None) -> tuple[Any, ...]:
        prompts = tuple(each.new_empty(max(sum(run) for row in runs for run in row), each.shape[1]) for each in prompt)
        generated = tuple(each.new_empty(len(runs), max(steps) + 13, each.shape[2]) for each in own)
        queries, tables = query.new_empty(len(running), *query.shape[1:]), map(slots.new_tensor, (running, runs))
        return queries, prompts, generated, *tables, length.new_tensor(steps), settings._replace(window=window)

    nested = [[[0, 70], [70, 9]], [[0, 70], [79, 1]], [[0, 70], [0, 0]], [[80, 5], [0, 0]]]
    long = arguments([[[0, 1030]]], [0], [1030], None)
    return [arguments(nested, [0, 2, 3], [67, 1, 40], settings.window and 90), long]


class _DecodingKernel(Kernel[..., Tensor]):
    """The tables' sizes and the window select no other code."""

    def variant(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return super().variant((*args[:3], args[-1].sinks))


# All tensors are contiguous.
ATTEND_NEW_TOKENS = _DecodingKernel(
    _attend,
    Triton("trainboost_padding_free.kernels.decoding:attend_new_tokens"),
    Native(LIBRARY, _launch),
    rows=_check_arguments,
)
