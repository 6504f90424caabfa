"""Answers and scores prompts, given as token ids. This engine runs stock transformers; a plugin may add a faster one.

An engine's cache holds for the weights and the active adapter that it was made with. After a change, make a new one.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from inspect import signature
from itertools import groupby, islice
from queue import SimpleQueue
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from trainboost import ConfigurationError
from trainboost_kit.compat.generation import CACHE
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.files import count_positions, fixed_frequencies_limit
from trainboost_kit.models.generation import require_finite, stop_tokens

_FACTORY = "_trainboost_engine"

Stop = Callable[[int, list[int]], bool]
"""Takes a prompt's index and its answer so far, and says whether to end there."""


class Sampling(NamedTuple):
    temperature: float = 0.0
    """Zero takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """One leaves the penalty of the model's generation config, if it has any."""


GREEDY = Sampling()
SAMPLING_FLAGS = ("temperature", "top_p", "top_k", "min_p")


class Completion(NamedTuple):
    index: int  # type: ignore[assignment]
    tokens: list[int]
    """Without the end token."""
    is_cut: bool
    """Whether it hit the length limit."""


class Answer:
    """A completion in the making."""

    def __init__(self, index: int, prompt: list[int], limit: int, ends: list[int], stop: Stop | None) -> None:
        self.index, self.prompt, self.limit, self._ends, self._stop = index, prompt, limit, ends, stop
        self.tokens: list[int] = []
        self.completion: Completion | None = None

    def add(self, token: int) -> bool:
        """Returns whether it has finished. Later tokens are ignored."""
        if self.completion is None:
            if not (has_ended := token in self._ends):
                self.tokens.append(token)
                has_ended = self._stop is not None and self._stop(self.index, self.tokens)
            if has_ended or len(self.tokens) >= self.limit:
                self.completion = Completion(self.index, self.tokens, not has_ended)
        return self.completion is not None


class Engine:
    keeps_ends = False
    """Whether an end token stays in its answer. The caller then ends the answer, by `stop` or by closing the stream."""

    def __init__(self, model: Model) -> None:
        self.model = model.eval()
        self._positions = count_positions(model.config.get_text_config())
        self._fixed_frequencies_limit = fixed_frequencies_limit(model.config.get_text_config())
        self._arguments = signature(type(causal_lm(model)).forward).parameters
        self._has_virtual_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._ends = stop_tokens(causal_lm(model).generation_config)
        self._cache: Any = None
        self._cached_tokens: list[int] = []

    def generate(
        self,
        prompts: Iterable[list[int]],
        max_new_tokens: int,
        batch_size: int,
        sampling: Sampling = GREEDY,
        stop: Stop | None = None,
    ) -> Iterator[Completion]:
        """Reads the prompts as it needs them, and yields their completions in the order in which they finish."""
        return self._complete(self._answers(prompts, max_new_tokens, stop), batch_size, sampling)

    def score(self, rows: Iterable[tuple[list[int], list[list[int]]]]) -> Iterator[list[Tensor]]:
        """For each prompt and its continuations, in order: their tokens' log-probabilities, in float32 on the CPU."""
        for prompt, continuations in rows:
            self._require_room(prompt, max(map(len, continuations), default=0) - 1)
            yield [self._score_one(prompt, each) if each else torch.zeros(0) for each in continuations]

    def stream(self, prompt: list[int], max_new_tokens: int, sampling: Sampling = GREEDY) -> Generator[int, None, None]:
        """Yields one answer's tokens. The next call computes only what follows the part that it has in common."""
        (answer,), cache = self._answers([prompt], max_new_tokens), self._take_cache(prompt)
        options = {} if cache is None else {CACHE: cache, "cache_implementation": None}
        tokens, is_abandoned = SimpleQueue[int | None](), Event()

        def add(new: list[int]) -> list[bool]:
            count, has_finished = len(answer.tokens), answer.add(new[0])
            if len(answer.tokens) > count:
                tokens.put(new[0])
            return [has_finished or is_abandoned.is_set()]

        def run() -> None:
            output = self._run_generate([answer], sampling, add, return_dict_in_generate=self._keeps_cache, **options)
            if self._keeps_cache:
                self._cache, self._cached_tokens = output.get(CACHE), output.sequences[0, :-1].tolist()

        with ThreadPoolExecutor(1) as thread:  # transformers' loop can't pause
            running = thread.submit(run)
            running.add_done_callback(lambda _: tokens.put(None))
            try:
                yield from iter(tokens.get, None)
            finally:
                is_abandoned.set()
        running.result()

    def _answers(self, prompts: Iterable[list[int]], max_new_tokens: int, stop: Stop | None = None) -> Iterator[Answer]:
        for index, prompt in enumerate(prompts):
            self._require_room(prompt, 1)
            limit = min(max_new_tokens, self._positions - len(prompt)) if self._positions else max_new_tokens
            yield Answer(index, list(prompt), limit, [] if self.keeps_ends else self._ends, stop)

    def _require_room(self, prompt: list[int], more: int) -> None:
        if not prompt:
            raise ConfigurationError("A prompt has no tokens. Give it some text.")
        if self._positions and (length := len(prompt) + more) > self._positions:
            raise ConfigurationError(
                f"A prompt needs {length:,} positions, and the model has {self._positions:,}. Shorten it."
            )

    def _complete(self, answers: Iterator[Answer], batch_size: int, sampling: Sampling) -> Iterator[Completion]:
        if "rwkv" in self.model.config.model_type:  # transformers' RWKV ignores the mask, and mixes the rows' states
            batch_size = 1
        while taken := sorted(islice(answers, batch_size), key=self._batch_key):
            for _, group in groupby(taken, self._batch_key):
                self._run_generate(batch := list(group), sampling, partial(_add_to_each, batch))
                yield from (each.completion or Completion(each.index, each.tokens, False) for each in batch)

    def _batch_key(self, answer: Answer) -> tuple[int, int]:
        """Answers with the same key can't change each other in one batch.

        A finished row's position goes on rising, so one that is near the model's last can't wait for others.
        """
        may_pad = self._takes_padding and len(answer.prompt) + answer.limit <= self._fixed_frequencies_limit
        return answer.limit, 0 if may_pad else len(answer.prompt)

    @cached_property
    def _takes_padding(self) -> bool:
        """Whether padding on the left leaves a prompt's answer as it is."""
        settings = causal_lm(self.model).generation_config
        shifts_positions = self._has_virtual_tokens or (self._positions and "position_ids" not in self._arguments)
        counts_padding = settings.min_length or settings.no_repeat_ngram_size
        return "attention_mask" in self._arguments and not (shifts_positions or counts_padding)

    def _run_generate(
        self, batch: list[Answer], sampling: Sampling, add: Callable[[list[int]], list[bool]], **options: Any
    ) -> Any:
        pad, width = next(iter(self._ends), 0), max(len(each.prompt) for each in batch)
        ids = [[pad] * (width - len(each.prompt)) + each.prompt for each in batch]
        mask = [[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in batch]
        return self.model.generate(
            input_ids=torch.tensor(ids, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
            max_new_tokens=batch[0].limit,
            pad_token_id=pad,
            stopping_criteria=StoppingCriteriaList([_EachStep(add)]),
            **generate_options(sampling) | options,
        )

    @torch.no_grad()
    def _score_one(self, prompt: list[int], continuation: list[int]) -> Tensor:
        ids, count = torch.tensor([[*prompt, *continuation]], device=self.model.device), len(continuation)
        inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, :-1]), "use_cache": False}
        logits = self.model(
            **inputs, **({"logits_to_keep": count} if "logits_to_keep" in self._arguments else {})
        ).logits
        scores = require_finite(logits[0, -count:]).float().log_softmax(-1)
        return scores.gather(1, ids[0, -count:, None].to(scores.device))[:, 0].cpu()

    @cached_property
    def _keeps_cache(self) -> bool:
        """Whether a next stream could use it. Asking for it in vain would rule out a plugin's faster cache."""
        kinds = {*(getattr(self.model.config.get_text_config(), "layer_types", None) or ())}
        is_recurrent = kinds - {"full_attention", "sliding_attention"}
        return not (is_recurrent or self._has_virtual_tokens) and self._fixed_frequencies_limit == math.inf

    def _take_cache(self, prompt: list[int]) -> Any:
        """The last stream's cache, cut back to what this prompt shares with it, if it is of a kind that can be."""
        cache, self._cache = self._cache, None
        kinds, common = {*map(type, getattr(cache, "layers", ()))}, _common_prefix(self._cached_tokens, prompt[:-1])
        if not (common and kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}):
            return None
        if cache.get_seq_length() != len(self._cached_tokens):
            return None
        if excess := len(self._cached_tokens) - common:
            if DynamicSlidingWindowLayer in kinds:  # it has dropped the keys that would come back into the window
                return None
            cache.crop(-excess)
        return cache


def generate_options(sampling: Sampling) -> dict[str, Any]:
    """What transformers' `generate` needs to give one answer for each row, drawn so, and to raise on NaN."""
    options: dict[str, Any] = {
        "do_sample": bool(sampling.temperature),
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "stop_strings": None,  # which need a tokenizer
        "use_cache": True,
        "logits_processor": LogitsProcessorList([_RequireFinite()]),
        "remove_invalid_values": False,  # which would hide them
    }
    options |= {name: getattr(sampling, name) for name in SAMPLING_FLAGS if sampling.temperature}
    return options | ({"repetition_penalty": sampling.repetition_penalty} if sampling.repetition_penalty != 1 else {})


def _add_to_each(batch: list[Answer], tokens: list[int]) -> list[bool]:
    return [*map(Answer.add, batch, tokens)]


class _RequireFinite(LogitsProcessor):
    """A class, since transformers reads its signature for each token, which takes far longer for a function."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        return require_finite(scores)


class _EachStep(StoppingCriteria):
    def __init__(self, add: Callable[[list[int]], list[bool]]) -> None:
        self._add = add

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.tensor(self._add(input_ids[:, -1].tolist()), device=input_ids.device)


def _common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def set_engine(model: Model, make: Callable[[Model], Engine]) -> None:
    vars(causal_lm(model))[_FACTORY] = make


def engine_of(model: Model) -> Engine:
    """A new engine: a plugin's, if one was installed on this model. It puts the model in evaluation mode."""
    return vars(causal_lm(model)).get(_FACTORY, Engine)(model)
