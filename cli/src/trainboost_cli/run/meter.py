"""Counts real tokens and time, step by step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainboost_cli.methods.method import Method
from trainboost_cli.methods.trees import REPEATS, TreeCollator
from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.patching.attributes import replacing


class Work(NamedTuple):
    tokens: int
    labels: int
    seconds: float


class Meter(TrainerCallback):
    """Padding doesn't count, nor does the time spent evaluating and saving. A tree's tokens count once."""

    def __init__(self, trainer: Trainer, method: Method) -> None:
        self._steps: list[Work] = []
        self._counts = torch.zeros(3, dtype=torch.long, device=trainer.args.device)
        """The step's tokens, its labels, and the tokens that repeat those of an earlier branch."""
        self._clock = 0.0
        # Ranks may run each other's batches, and other methods run a batch more than once, so there the trainer's
        # own count is used. It has no labels.
        self._seen, self._seen_tokens = 0, partial(method.seen_tokens, trainer)
        self._counts_itself = method.is_supervised and trainer.args.world_size == 1
        self._has_trees, self._accelerator = isinstance(trainer.data_collator, TreeCollator), trainer.accelerator
        if self._has_trees:
            wrap_method(trainer, "get_train_dataloader", partial(_counting_repeats, trainer))
        if self._counts_itself or self._has_trees:
            wrap_method(trainer, "get_batch_samples", self._get_batch_samples)
        trainer.add_callback(self)

    def total(self, untimed: int = 1) -> Work:
        """The work of all ranks, without the first steps, which warm up."""
        steps = self._steps[untimed:] or self._steps or [Work(0, 0, 1.0)]
        return Work(*(sum(column) for column in zip(*steps, strict=True)))

    def last(self) -> Work:
        return self._steps[-1]

    def _get_batch_samples(self, stock: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Counts the step's microbatches as they are drawn, since the model may get them merged."""
        return stock(map(self._count, batches), *args, **kwargs)

    def _count(self, batch: dict[str, Any]) -> dict[str, Any]:
        self._counts[2] += batch.pop(REPEATS, 0)
        mask, labels = batch.get("attention_mask"), batch.get("labels")
        if labels is not None:
            self._counts[1] += (labels[:, 1:] != -100).sum()
        if mask is None:  # packed rows, whose padding is a document with no label
            documents = (batch["position_ids"] == 0).flatten().cumsum(0)
            is_labelled = torch.ones_like(documents) if labels is None else (labels != -100).flatten().long()
            mask = documents.new_zeros(len(documents) + 1).index_add_(0, documents, is_labelled)[documents] > 0
        self._counts[0] += mask.sum()
        return batch

    def on_step_end(self, args: TrainingArguments, *unused: Any, **kwargs: Any) -> None:
        counts = self._accelerator.reduce(self._counts) if self._has_trees else self._counts
        tokens, labels, repeats = counts.tolist()  # this waits for the device, so the step is over
        if not self._counts_itself:
            seen = self._seen_tokens() - self._seen
            tokens, labels, repeats = seen, 0, repeats * seen // max(1, tokens)  # ranks may have drawn the same batch
            self._seen += seen
        self._steps.append(Work(tokens - repeats, labels, time.perf_counter() - self._clock))
        self._counts.zero_()
        self._restart_clock()

    def on_train_begin(self, *unused: Any, **kwargs: Any) -> None:
        self._seen = self._seen_tokens()  # some counts go on from a checkpoint's
        self._restart_clock()

    def _restart_clock(self, *unused: Any, **kwargs: Any) -> None:
        self._clock = time.perf_counter()

    on_evaluate = on_save = _restart_clock


def _counting_repeats(trainer: Trainer, stock: Callable[[], Any]) -> Any:
    with replacing(trainer, "data_collator", replace(trainer.data_collator, counts_repeats=True)):
        return stock()
