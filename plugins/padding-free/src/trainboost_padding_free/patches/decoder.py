"""Runs the backbone for one rollout: its prompts as a flat batch, and then a token at a time."""

import math
from collections import deque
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
from trainboost_padding_free import layout as layouts
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.native import LIBRARY
from trainboost_padding_free.ops.prefix_cache import PrefixCache, Tables
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import read_batch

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

    def __init__(self, backbone: BackbonePatch, kwargs: dict[str, Any], max_length: int, runner: StepRunner) -> None:
        _check_call(backbone, kwargs, max_length)
        batch = read_batch({name: kwargs.get(name) for name in _PROMPTS}, {}, backbone.config)
        assert batch.tokens is not None
        real = np.ones(batch.tokens.shape, bool) if batch.real is None else batch.real
        documents = layouts.find_documents(batch.positions, real)
        if not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any() or len(documents) != len(real):
            raise LeaveStock("a prompt is empty, or padded elsewhere than on the left")
        last = np.zeros_like(real)
        last[:, -1] = True
        shareable = batch.tokens if backbone.planner.may_share_prompts() else None
        inputs = {"input_ids": batch.tokens, "position_ids": batch.positions}
        shared = layouts.share_prefixes(documents, batch.positions, shareable)
        layout = layouts.arrange(*shared, real.shape, batch.device, last, inputs)
        if layout.spans.queries > most_prompts(backbone, batch.device) * real.shape[1]:
            raise LeaveStock(NO_KERNEL)
        places = layout.places.cpu().numpy()
        paths = [places[document] for document in documents]
        self._backbone, self._layout, self._device = backbone, layout, batch.device
        self._cache = PrefixCache(paths, max_length - real.shape[1], batch.positions[:, -1].copy())
        self._ends, self._rows = np.unique([path[-1] for path in paths], return_inverse=True)
        """`_rows` has each row's place in the last call's output."""
        self._carried: deque[Tensor] = deque()
        self._tokens, self._runner = torch.empty(len(paths), 1, dtype=torch.long, device=batch.device), runner
        self._tables: Tables | None = None

    def prefill(self) -> tuple[Any, Tensor]:
        layout = self._layout
        assert layout.scored is not None
        segments = Segments(layout.spans.previous, self._ends, carried=self._carried)
        output = self._backbone.run_flat(layout, layout.inputs, segments, self._cache)
        hidden = output.last_hidden_state[0]
        output.last_hidden_state = hidden.index_select(0, layout.scored.to(hidden.device))[:, None]
        self._layout = replace(layout, scored=None)
        self._cache.reserve(self._runner.begin())
        return output, self._upload(self._rows)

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
        self._tokens.copy_(tokens)
        step = partial(run_step, self._backbone, self._layout, cache, tables, self._tokens, segments)
        return self._runner.run(step, tables.rows), self._device_rows

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self._device)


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
        decoder = PrefixDecoder(backbone, prompts | {"cache": DynamicCache()}, 9, StepRunner())
        steps = [decoder.prefill(), decoder.step(ids[:, 7:8], None)]
        steps.append(decoder.step(ids[:, 8:], np.array([False, True, False])))
    actual = torch.cat([output[0][rows.to(output[0].device)] for output, rows in steps], 1)
    if not checks.near(module, actual, expected, torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 1]])):
        raise LeaveStock("decoding on our cache changes its outputs")
