"""Continuous batching: each answer has a slot in the decode step, and a finished one's slot goes to the next prompt.

The step keeps its shapes and addresses meanwhile, so that one recording of it serves many prompts.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from trainboost_kit.contracts.decoding import step_runner
from trainboost_kit.contracts.head import Model
from trainboost_kit.kernels.tensors import upload
from trainboost_kit.models.engine import Answer, Completion, Sampling
from trainboost_kit.models.generation import require_finite
from trainboost_kit.patching.threads import in_this_thread
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.ops.prompt_pool import Prompt, PromptPool
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.decoder import plan_pass, run_step
from trainboost_padding_free.patches.replay import ReplayedSteps
from trainboost_padding_free.patches.rollouts import GeneratePatch
from trainboost_padding_free.spans import Indices

PASS_TOKENS = 2048
"""A prefill takes no further prompt once it has this many new tokens, which bounds its activations."""
_DROP_AT = 0.75  # of the step's rows still busy: each smaller step must be recorded anew


class Passes:
    """Runs the backbone from inside the model's own forward, which adds its autocast, head, scale and soft cap."""

    def __init__(self, model: Model, patch: GeneratePatch) -> None:
        self.model, self.patch, self.device = model, patch, checks.input_device(patch.backbone.module)
        self.layout: Layout
        """Of the last prefill."""
        self._ignored = torch.zeros(1, 1, dtype=torch.long, device=self.device)

    @torch.no_grad()
    def logits(self, backbone: Callable[[dict[str, Any]], Any], tokens: Tensor | None = None) -> Tensor:
        """`[tokens, vocabulary]`. `backbone` gets the backbone's arguments, and gives its output."""
        with in_this_thread(self.patch, "stand_in", backbone):
            ids = self._ignored if tokens is None else tokens
            return self.model(input_ids=ids, use_cache=False, return_dict=True).logits.flatten(0, 1)

    def prefill(self, pool: PromptPool, kept: Iterable[Prompt], reads: list[tuple[Prompt, int]]) -> tuple[Any, Indices]:
        """Runs `plan_pass`'s pass. Gives the output for the distinct tokens that are read, and each read's places."""
        (layout, _, places), outputs = plan_pass(pool, kept, reads, self.device), []

        def run(kwargs: dict[str, Any]) -> Any:
            outputs.append(select(self.patch.backbone.run_flat(layout, layout.inputs, None, pool), layout.scored))
            return select(outputs[0], slice(1))  # with no row, a packed head would run its reference, and decode it all

        self.logits(run)
        self.layout = replace(layout, scored=None)
        return outputs[0], places

    def head(self, output: Any, rows: Tensor | slice) -> Tensor:
        return self.logits(lambda kwargs: select(output, rows))

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.device)


def select(output: Any, rows: Any) -> Any:
    """The backbone's output with only these tokens' states, one in each row."""
    hidden = output.last_hidden_state.flatten(0, 1)
    return replace(output, last_hidden_state=hidden[rows.to(hidden.device) if isinstance(rows, Tensor) else rows, None])


class ContinuousBatch:
    """With `has_turns`, the pool has each finished answer until the next prompts come, since one may continue it."""

    def __init__(
        self, passes: Passes, pool: PromptPool, slots: int, max_steps: int, sampling: Sampling, has_turns: bool = False
    ) -> None:
        self._has_turns, self._finished = has_turns, list[Prompt]()
        self._passes, self._pool, self._sampler = passes, pool, _Sampler(sampling, slots)
        self.rows: dict[int, tuple[Answer, Prompt]] = {}
        """The unfinished answers, by slot."""
        self._cache = PrefixCache([np.zeros(1, np.int64)] * slots, max_steps)
        self._tokens = passes.upload(np.zeros((slots, 1), np.int64))
        patch = passes.patch
        self._runner = step_runner(patch.backbone.module, None) or ReplayedSteps(patch.model, may_change=False)
        self._has_begun = False

    def admit(self, answers: list[Answer]) -> list[Completion]:
        """Prefills them into free slots, and picks their first tokens. Gives those that end there."""
        slots = [slot for slot in range(len(self._tokens)) if slot not in self.rows][: len(answers)]
        finished, group, earlier, self._finished = [], [], self._finished, []
        for slot, answer in zip(slots, answers, strict=True):
            self.rows[slot] = answer, self._pool.add(answer.prompt, len(answer.prompt) - 1)
            group.append(slot)
            if self._pool.pending >= PASS_TOKENS or slot == slots[-1]:
                reads = [(self.rows[each][1], -1) for each in group]
                kept = self._needed() + (earlier if slot != slots[-1] else [])
                output, places = self._passes.prefill(self._pool, kept, reads)
                finished += self._pick(self._passes.head(output, self._passes.upload(places)), group)
                group = []
        self._update_cache(slots)
        return finished

    def step(self, has_more: bool) -> list[Completion]:
        """Gives each row a token. Free slots run idle while the caller `has_more` prompts for them."""
        cache, sizes = self._cache, (len(self._cache.running), len(self.rows))
        if not has_more and sizes[1] <= _DROP_AT * sizes[0] and self._runner.should_drop(*sizes):
            cache.drop(np.array([slot not in self.rows for slot in range(len(self._tokens))]))
        places = np.flatnonzero([slot in self.rows for slot in cache.running.tolist()])

        def run(kwargs: dict[str, Any]) -> Any:
            if not self._has_begun:
                cache.reserve(self._runner.begin())
                self._has_begun = True
            tables, passes = cache.start_step(self._passes.device), self._passes
            step = partial(run_step, passes.patch.backbone, passes.layout, cache, tables, self._tokens, None)
            return select(self._runner.run(step, tables.rows), passes.upload(places))

        answers = {slot: answer for slot, (answer, _) in self.rows.items()}
        finished = self._pick(self._passes.logits(run), cache.running[places].tolist())
        if finished and self._has_turns:  # now, since a free slot's idle steps overwrite its keys
            self._keep({slot: answer for slot, answer in answers.items() if answer.completion})
            self._update_cache([])
        return finished

    def keep_answer(self, answer: Answer) -> PromptPool:
        """Ends a batch that has had only this answer. Gives the pool, which now has its keys and values too."""
        self._keep({0: answer})
        return self._pool

    def _keep(self, answers: dict[int, Answer]) -> None:
        texts = {slot: (each.prompt, each.tokens[:-1]) for slot, each in answers.items()}  # the last may not have run
        self._finished += self._pool.add_answers(texts, self._cache.own, self._needed())

    def _needed(self) -> list[Prompt]:
        return self._finished + [prompt for _, prompt in self.rows.values()]

    def _update_cache(self, new: list[int]) -> None:
        self._cache.admit(self._pool.layers, {slot: prompt.path for slot, (_, prompt) in self.rows.items()}, new)

    def _pick(self, logits: Tensor, slots: list[int]) -> list[Completion]:
        answers, index = [self.rows[slot][0] for slot in slots], self._passes.upload(np.array(slots))
        tokens = self._sampler.pick(logits, index, answers)
        self._tokens.index_copy_(0, index, tokens.to(index.device))
        for answer, (token,) in zip(answers, tokens.tolist(), strict=True):
            answer.add(token)
        if ended := [slot for slot, answer in zip(slots, answers, strict=True) if answer.completion]:
            self._cache.release(ended)
            self._finished += [self.rows[slot][1] for slot in ended if self._has_turns]
        return [*filter(None, (self.rows.pop(slot)[0].completion for slot in ended))]


class _Sampler:
    """What transformers' loop does with the logits, for rows of any length."""

    def __init__(self, sampling: Sampling, slots: int) -> None:
        self._slots, self._penalty, self._warpers = slots, sampling.repetition_penalty, [*_warpers(sampling)]
        self._seen: Tensor | None = None
        """For each slot, which tokens are in its text."""

    def pick(self, logits: Tensor, slots: Tensor, answers: list[Answer]) -> Tensor:
        """`[rows, 1]`."""
        scores, slots = require_finite(logits).float(), slots.to(logits.device)
        if self._penalty != 1:
            if self._seen is None:
                self._seen = scores.new_zeros(self._slots, scores.shape[1], dtype=torch.bool)
            for row, answer in enumerate(answers):
                if not answer.tokens:
                    seen = self._seen.new_zeros(scores.shape[1])
                    seen[[token for token in answer.prompt if token < len(seen)]] = True
                    self._seen[slots[row : row + 1]] = seen
            penalised = torch.where(scores < 0, scores * self._penalty, scores / self._penalty)
            scores = torch.where(self._seen[slots], penalised, scores)
        for warper in self._warpers:
            scores = warper(None, scores)
        tokens = scores.softmax(-1).multinomial(1) if self._warpers else scores.argmax(-1, keepdim=True)
        if self._seen is not None:
            self._seen[slots, tokens[:, 0]] = True
        return tokens


def _warpers(sampling: Sampling) -> Iterator[Any]:
    if sampling.temperature:
        yield TemperatureLogitsWarper(float(sampling.temperature))
        if sampling.top_k:
            yield TopKLogitsWarper(sampling.top_k)
        if sampling.top_p < 1:
            yield TopPLogitsWarper(sampling.top_p)
        if sampling.min_p:
            yield MinPLogitsWarper(sampling.min_p)
