"""The fast engine. Prompts share one prefix tree for a whole run, and the head gets only positions that are read."""

from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost_kit.contracts.graphs import replay_obstacle
from trainboost_kit.contracts.head import Model
from trainboost_kit.contracts.placement import Placement, placement_of
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.models.engine import GREEDY, Answer, Completion, Engine, Sampling, Stop
from trainboost_kit.models.generation import require_finite
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.ops.prompt_pool import Prompt, PromptPool
from trainboost_padding_free.patches import checks, decoder
from trainboost_padding_free.patches.batching import PASS_TOKENS, ContinuousBatch, Passes
from trainboost_padding_free.patches.rollouts import GeneratePatch

Row = tuple[list[int], list[list[int]]]

_GROUPS = 8  # prompts are admitted once one slot in this many is free: a prefill of fewer would be wasteful
_HEAD_ROWS = 256  # whose logits exist at once
_PASS_PROMPTS = 256  # each is a document with a list of all its keys, however few of them are new
# The settings of a generation config that the caller replaces, that we follow, or that change no token.
_SERVED = {*Sampling._fields, "do_sample", "num_beams", "num_return_sequences", "max_length", "max_new_tokens"}
_SERVED |= {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation"}
_SERVED |= {"remove_invalid_values", "stop_strings", "length_penalty", "transformers_version", "_from_model_config"}


class PrefixEngine(Engine):
    """Its record counts prompts. Those that it can't serve exactly go to the stock engine, and so to rollouts."""

    def __init__(self, patch: GeneratePatch, record: PatchRecord, model: Model) -> None:
        super().__init__(model)
        self._patch, self._record = patch, record
        self._most_prompts = 0.0
        self._pool: PromptPool | None = None
        """The last call's, if a later turn may continue its answers."""
        self._streamed: tuple[ContinuousBatch, Answer] | None = None

    def generate(
        self,
        prompts: Iterable[list[int]],
        max_new_tokens: int,
        batch_size: int,
        sampling: Sampling = GREEDY,
        stop: Stop | None = None,
    ) -> Iterator[Completion]:
        answers = self._answers(prompts, max_new_tokens, stop)
        for is_served, group in groupby(answers, lambda each: self._serves_answer(each, batch_size)):
            if is_served:
                yield from self._batch_continuously(group, max_new_tokens, batch_size, sampling)
            else:
                yield from self._complete(group, batch_size, sampling)

    def score(self, rows: Iterable[Row]) -> Iterator[list[Tensor]]:
        for is_served, group in groupby(rows, lambda row: self._serves(len(row[0]) + max(map(len, row[1]), default=0))):
            yield from (self._score_as_tree if is_served else super().score)(group)

    def stream(self, prompt: list[int], max_new_tokens: int, sampling: Sampling = GREEDY) -> Generator[int, None, None]:
        (answer,) = self._answers([prompt], max_new_tokens)
        if not self._serves_answer(answer, 1):
            yield from super().stream(prompt, max_new_tokens, sampling)
            return
        last, self._streamed = self._streamed, None  # Ctrl-C in the prefill would leave the pool half written
        pool = PromptPool() if last is None else last[0].keep_answer(last[1])
        batch = ContinuousBatch(self._passes, pool, 1, answer.limit, self._with_penalty(sampling))
        batch.admit([answer])
        self._streamed = last = batch, answer
        for count in range(answer.limit):
            if count and batch.rows and self._streamed is last:
                batch.step(has_more=False)
            if count == len(answer.tokens):
                return
            yield answer.tokens[count]

    def _batch_continuously(
        self, answers: Iterator[Answer], max_steps: int, batch_size: int, sampling: Sampling
    ) -> Iterator[Completion]:
        first = list(islice(answers, batch_size))
        slots, answers, has_more = len(first), chain(first, answers), True
        pool, self._pool = self._pool or PromptPool(), None
        batch = ContinuousBatch(self._passes, pool, slots, max_steps, self._with_penalty(sampling), self.keeps_ends)
        while has_more or batch.rows:
            if has_more and (free := slots - len(batch.rows)) * _GROUPS >= slots:
                admitted = list(islice(answers, free))
                has_more = len(admitted) == free
                yield from batch.admit(admitted) if admitted else ()
            else:
                yield from batch.step(has_more)
        self._pool = pool if self.keeps_ends else None

    def _score_as_tree(self, rows: Iterator[Row]) -> Iterator[list[Tensor]]:
        pool = PromptPool()
        for first in rows:
            taken, reads = [], []
            for prompt, continuations in chain([first], rows):
                self._require_room(prompt, max(map(len, continuations), default=0) - 1)
                start = len(prompt) - 1
                reads += [(pool.add(prompt + each[:-1], start), start) for each in continuations if each]
                taken.append(continuations)
                if pool.pending >= PASS_TOKENS or max(len(reads), len(taken)) >= _PASS_PROMPTS:
                    break
            targets = [each for continuations in taken for each in continuations]
            found = self._log_probs(pool, reads, [*chain(*targets)]) if reads else torch.zeros(0)
            parts = iter(found.split([*map(len, targets)]) if targets else ())
            yield from (list(islice(parts, len(each))) for each in taken)

    def _log_probs(self, pool: PromptPool, reads: list[tuple[Prompt, int]], targets: list[int]) -> Tensor:
        output, places = self._passes.prefill(pool, (), reads)
        found, tokens = torch.empty(len(targets), dtype=torch.float32, device="cpu"), np.array(targets)
        for start in range(0, places.max() + 1, _HEAD_ROWS):
            logits = require_finite(self._passes.head(output, slice(start, start + _HEAD_ROWS)))
            inside = np.flatnonzero((places >= start) & (places < start + _HEAD_ROWS))
            found[inside] = logits.float().log_softmax(-1)[places[inside] - start, tokens[inside]].cpu()
        return found

    def _with_penalty(self, sampling: Sampling) -> Sampling:
        own = self._patch.model.generation_config.repetition_penalty or 1.0
        return sampling._replace(repetition_penalty=own) if sampling.repetition_penalty == 1 else sampling

    def _serves_answer(self, answer: Answer, batch_size: int) -> bool:
        reason = self._problem or self._unserved_setting
        if not reason and batch_size > self._most_prompts:
            reason = decoder.NO_KERNEL
        return self._serves(len(answer.prompt) + answer.limit, reason)

    def _serves(self, length: int, reason: str | None = None) -> bool:
        changes_frequencies = length > self._fixed_frequencies_limit
        reason = reason or self._problem or (decoder.CHANGING_FREQUENCIES if changes_frequencies else None)
        self._record.count(reason)
        return reason is None

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.model, self._patch)

    @cached_property
    def _unserved_setting(self) -> str | None:
        settings = self._patch.model.generation_config.to_diff_dict()
        names = (name for name, value in settings.items() if value or (value == 0 and name.endswith("_id")))
        return next((f"its generation config has {name}" for name in names if name not in _SERVED), None)

    @cached_property
    def _problem(self) -> str | None:
        """Why it can serve no prompt."""
        backbone, model = self._patch.backbone, self._patch.model
        if backbone.support.recurrent_layers:
            return "it has recurrent layers"
        if placement_of(model) != Placement() or has_budget(model):
            return "its weights are sharded or streamed, or it has a memory budget"
        if not backbone.planner.may_share_prompts():
            return "prefix sharing is off"
        if reason := backbone.problem or self._patch.fallback_reason() or replay_obstacle(model):
            return reason
        try:
            with checks.checking(backbone.module, "it doesn't run on our cache"):
                self._compare_with_stock()
        except LeaveStock as reason:
            return str(reason)
        return None

    def _compare_with_stock(self) -> None:
        """A few tokens' logits, in two passes. Whatever wraps the backbone must not depend on the tokens."""
        backbone, passes, pool = self._patch.backbone, self._passes, PromptPool()
        tokens, dtypes = checks.random_tokens(backbone.module, 1, 6), []

        def check_call(kwargs: dict[str, Any]) -> None:
            if kwargs.get("input_ids") is None or decoder.cache_of(kwargs) is not None:
                raise LeaveStock("its adapter adds virtual tokens")
            decoder.check_arguments(backbone, kwargs)
            self._patch.check()
            self._most_prompts = decoder.most_prompts(backbone, passes.device)
            dtypes.append(product_dtype(backbone.module.get_input_embeddings().weight))

        expected = passes.logits(check_call, passes.upload(tokens))[3:]
        if not dtypes:
            raise LeaveStock("its forward doesn't call its backbone")
        expected = expected.to(dtypes[0])  # for the tolerance: a trainer widens the outputs of its autocast
        passes.prefill(pool, (), [(pool.add(tokens[0, :3].tolist(), 2), 2)])
        output, _ = passes.prefill(pool, (), [(pool.add(tokens[0].tolist(), 3), 3)])
        if not checks.near(backbone.module, passes.head(output, slice(3)), expected, torch.ones(3)):
            raise LeaveStock("our cache changes its logits")
