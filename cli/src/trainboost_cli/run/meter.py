"""Counts real tokens and time, step by step."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainboost_cli.methods.method import Method
from trainboost_kit.compat.trainer import wrap_method


class Work(NamedTuple):
    tokens: int
    labels: int
    seconds: float


class Meter(TrainerCallback):
    """Padding doesn't count, nor does the time spent evaluating and saving."""

    def __init__(self, trainer: Trainer, method: Method) -> None:
        self._steps: list[Work] = []
        self._counts = torch.zeros(2, dtype=torch.long, device=trainer.args.device)
        """The step's tokens and labels."""
        self._clock = 0.0
        # Ranks may run each other's batches, and other methods run a batch more than once, so there the trainer's
        # own count is used. It has no labels.
        self._seen, self._seen_tokens = 0, partial(method.seen_tokens, trainer)
        self._counts_itself = method.is_supervised and trainer.args.world_size == 1
        if self._counts_itself:
            wrap_method(trainer, "get_batch_samples", self._get_batch_samples)
        trainer.add_callback(self)

    def total(self, untimed: int = 1) -> Work:
        """The work of all ranks, without the first steps, which warm up."""
        steps = self._steps[untimed:] or self._steps or [Work(0, 0, 1.0)]
        return Work(*(sum(column) for column in zip(*steps, strict=True)))

    def last(self) -> Work:
        return self._steps[-1]

    def _get_batch_samples(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Counts the step's microbatches as they are drawn, since the model may get them merged."""
        batches, items = stock(*args, **kwargs)
        for batch in batches:
            self._count(batch)
        return batches, items

    def _count(self, batch: Mapping[str, Any]) -> None:
        mask, labels = batch.get("attention_mask"), batch.get("labels")
        if labels is not None:
            self._counts[1] += (labels[:, 1:] != -100).sum()
        if mask is None:  # packed rows, whose padding is a document with no label
            documents = (batch["position_ids"] == 0).flatten().cumsum(0)
            is_labelled = torch.ones_like(documents) if labels is None else (labels != -100).flatten().long()
            mask = documents.new_zeros(len(documents) + 1).index_add_(0, documents, is_labelled)[documents] > 0
        self._counts[0] += mask.sum()

    def on_step_end(self, args: TrainingArguments, *unused: Any, **kwargs: Any) -> None:
        tokens, labels = self._counts.tolist()  # this waits for the device, so the step is over
        if not self._counts_itself:
            tokens = self._seen_tokens() - self._seen
            self._seen += tokens
        self._steps.append(Work(tokens, labels, time.perf_counter() - self._clock))
        self._counts.zero_()
        self._restart_clock()

    def on_train_begin(self, *unused: Any, **kwargs: Any) -> None:
        self._seen = self._seen_tokens()  # some counts go on from a checkpoint's
        self._restart_clock()

    def _restart_clock(self, *unused: Any, **kwargs: Any) -> None:
        self._clock = time.perf_counter()

    on_evaluate = on_save = _restart_clock
