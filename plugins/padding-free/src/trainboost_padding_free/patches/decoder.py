"""Runs the backbone for one rollout: its prompts as a flat batch, and then a token at a time."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from trainboost_kit.contracts.decoding import StepRunner
from trainboost_kit.contracts.head import wants_router_logits
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.backends import runs_native, runs_triton
from trainboost_kit.kernels.tensors import product_dtype, upload
from trainboost_kit.models.files import fixed_frequencies_limit
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.native import LIBRARY
from trainboost_padding_free.ops.prefix_cache import PrefixCache, Tables
from trainboost_padding_free.ops.prompt_pool import Prompt, PromptPool
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import read_batch
from trainboost_padding_free.patches.turns import LastTurn, Turn
from trainboost_padding_free.spans import Indices

_CACHES = ("cache", "past_key_values")
_PROMPTS = ("input_ids", "attention_mask", "position_ids")
_KNOWN = {*_PROMPTS, *_CACHES, "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_KNOWN |= {"tokenizer"}  # for stop strings: `generate` passes it on, and no model reads it
_MAX_REFERENCE_WASTE = 8  # the reference scores each row against every prompt

NO_KERNEL = "there are many prompts, and no decoding kernel for this device and dtype"
CHANGING_FREQUENCIES = "its rotary frequencies change within this length"


def cache_of(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in _CACHES if kwargs.get(name) is not None), None)


class PrefixDecoder:
    """Built from the arguments of the backbone's first call. The constructor may raise `LeaveStock`, and runs nothing.

    `prefill` and `step` return the backbone's output, with one position in each row, and for each of the caller's rows
    its index in that output.
    """

    def __init__(
        self, backbone: BackbonePatch, kwargs: dict[str, Any], max_length: int, runner: StepRunner, last: LastTurn
    ) -> None:
        _check_call(backbone, kwargs, max_length)
        batch = read_batch({name: kwargs.get(name) for name in _PROMPTS}, {}, backbone.config)
        assert batch.tokens is not None
        real = np.ones(batch.tokens.shape, bool) if batch.real is None else batch.real
        if not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
            raise LeaveStock("a prompt is empty, or padded elsewhere than on the left")
        if (batch.positions != real.cumsum(1) - 1)[real].any():
            raise LeaveStock("the caller passes its own positions")
        self._texts = texts = [row[mask] for row, mask in zip(batch.tokens, real, strict=True)]
        self._backbone, self._device, self._max_steps = backbone, batch.device, max_length - real.shape[1]
        self._version, turn = last.version(backbone, texts, self._max_steps, batch.device.type == "cpu"), last.take()
        pool = turn.resume(self._version, texts) if turn and self._version else None
        self._pool = pool or PromptPool(backbone.planner.may_share_prompts())
        order = sorted(range(len(texts)), key=lambda row: texts[row].tobytes())  # so that a group's rows are neighbours
        added = {row: self._pool.add(texts[row], len(texts[row]) - 1) for row in order}
        self._prompts = [added[row] for row in range(len(texts))]
        keys = np.count_nonzero(np.bincount(np.concatenate([each.path for each in self._prompts])))
        if keys > most_prompts(backbone, batch.device) * real.shape[1]:
            raise LeaveStock(NO_KERNEL)
        self._carried: deque[Tensor] = deque()
        self._given: list[Tensor] = []
        self._tokens, self._runner = torch.empty(len(texts), 1, dtype=torch.long, device=batch.device), runner
        self._tables: Tables | None = None
        self._rows: Indices  # each row's place in the last call's output

    def prefill(self) -> tuple[Any, Tensor]:
        layout, ends, self._rows = plan_pass(self._pool, (), [(each, -1) for each in self._prompts], self._device)
        segments = Segments(layout.spans.previous, ends, carried=self._carried)
        output = self._backbone.run_flat(layout, layout.inputs, segments, self._pool)
        hidden = output.last_hidden_state[0]
        output.last_hidden_state = hidden.index_select(0, upload(torch.from_numpy(ends), hidden.device))[:, None]
        self._layout, paths = replace(layout, scored=None), [each.path for each in self._prompts]
        self._cache = PrefixCache(paths, self._max_steps)
        self._cache.admit(self._pool.layers, dict(enumerate(paths)), [])
        self._cache.reserve(self._runner.begin())
        return output, self._upload(self._rows)

    def turn(self, with_answers: bool) -> Turn | None:
        """Once the rollout has ended."""
        given, cache = self._given if with_answers else [], self._cache
        return self._version and Turn(self._version, self._pool, self._texts, given, cache.steps, cache.own)

    def step(self, tokens: Tensor, finished: NDArray[np.bool_] | None) -> tuple[Any, Tensor]:
        """`tokens` is `[rows, 1]`, and `finished` a mask of the rows that have stopped."""
        cache = self._cache
        if finished is not None and len(finished) == len(tokens):
            unfinished = np.count_nonzero(~finished[cache.running])
            if self._runner.should_drop(len(cache.running), int(unfinished)):
                cache.drop(finished)
        tables, places = cache.start_step(self._device), np.arange(len(cache.running))
        segments = Segments(-2 - self._rows[cache.running], places, int(self._rows.max()) + 1, self._carried)
        if tables is not self._tables:
            self._rows = np.zeros(len(tokens), np.int64)
            self._rows[cache.running] = places
            self._tables, self._device_rows = tables, self._upload(self._rows)
        self._given.append(self._tokens.copy_(tokens).clone())
        step = partial(run_step, self._backbone, self._layout, cache, tables, self._tokens, segments)
        return self._runner.run(step, tables.rows), self._device_rows

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self._device)


def plan_pass(
    pool: PromptPool, kept: Iterable[Prompt], reads: list[tuple[Prompt, int]], device: torch.device
) -> tuple[Layout, Indices, Indices]:
    """Starts a pass on the pool's new tokens. Each read is a prompt, and the position from which its states are wanted.

    Gives the layout, the distinct tokens that are read, and where each wanted state is among those.
    """
    spans, tokens, positions = pool.start_pass(kept)
    scored, places = np.unique(np.concatenate([pool.places(*each) for each in reads]), return_inverse=True)
    arrays = np.arange(len(tokens)), scored, tokens[None], positions[None]
    order, wanted, *inputs = (upload(torch.from_numpy(each), device) for each in arrays)
    named = dict(zip(("input_ids", "position_ids"), inputs, strict=True))
    return Layout((1, len(tokens)), order, order, spans, wanted, inputs=named), scored, places


def run_step(
    backbone: BackbonePatch,
    layout: Layout,
    cache: PrefixCache,
    tables: Tables,
    tokens: Tensor,
    segments: Segments | None,
) -> Any:
    """The backbone's output for the running rows of `tokens`. It may run twice."""
    cache.rewind()
    inputs = {"input_ids": tokens[tables.rows], "position_ids": tables.positions[:, None]}
    return backbone.run_flat(layout, inputs, segments, cache)


def most_prompts(backbone: BackbonePatch, device: torch.device) -> float:
    """How many unrelated prompts are worth decoding together."""
    dtype = product_dtype(backbone.module.get_input_embeddings().weight)
    return math.inf if runs_triton(device) or runs_native(LIBRARY, device, {dtype}) else _MAX_REFERENCE_WASTE


def check_arguments(backbone: BackbonePatch, kwargs: dict[str, Any]) -> None:
    for name, value in kwargs.items():
        if name not in _KNOWN and (isinstance(value, Tensor) or value):
            raise LeaveStock(f"the call has {name}")
    if wants_router_logits(backbone.module, kwargs) or getattr(backbone.config, "output_hidden_states", False):
        raise LeaveStock("the config asks for router logits or hidden states")


def _check_call(backbone: BackbonePatch, kwargs: dict[str, Any], max_length: int) -> None:
    check_arguments(backbone, kwargs)
    cache = cache_of(kwargs)
    if cache is None or (backbone.support.attentions and cache.get_seq_length()) or kwargs.get("input_ids") is None:
        raise LeaveStock("the call doesn't begin with tokens and an empty cache")
    if max_length > fixed_frequencies_limit(backbone.config):
        raise LeaveStock(CHANGING_FREQUENCIES)
    if backbone.planner.adds_noise() or checks.drops_attention(backbone.support.attentions):
        raise LeaveStock("it is in training mode, with attention dropout or NEFTune")


def check_decoding(backbone: BackbonePatch) -> None:
    """Decode two tokens after padded prompts with a shared prefix, and compare with one stock pass over it all."""
    module, device = backbone.module, checks.input_device(backbone.module)
    tokens, real = checks.random_tokens(module, 3, 9), np.arange(9) >= np.array([[2], [0], [0]])
    tokens[2, :5] = tokens[1, :5]
    ids, mask, positions = (torch.from_numpy(x).to(device).long() for x in (tokens, real, (real.cumsum(1) - 1) * real))
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    with checks.checking(module, "it doesn't decode on our cache"):
        expected = backbone.stock(**inputs, use_cache=False)[0][:, 6:]
        prompts = {name: each[:, :7] for name, each in inputs.items()}
        decoder = PrefixDecoder(backbone, prompts | {"cache": DynamicCache()}, 9, StepRunner(), LastTurn())
        steps = [decoder.prefill(), decoder.step(ids[:, 7:8], None)]
        steps.append(decoder.step(ids[:, 8:], np.array([False, True, False])))
    actual = torch.cat([output[0][rows.to(output[0].device)] for output, rows in steps], 1)
    if not checks.near(module, actual, expected, torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 1]])):
        raise LeaveStock("decoding on our cache changes its outputs")
