"""GRPO and RLOO score new completions a microbatch at a time, without gradients. This gives them larger batches."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.compat.trl_methods import SCORES
from trainboost_kit.host.memory import is_out_of_memory
from trainboost_padding_free.merging.cap import PassCap, most_on_any_rank
from trainboost_padding_free.merging.refusals import training_refusal
from trainboost_padding_free.merging.schedule import Scheduler


class MergedScoring:
    def __init__(self, trainer: Any, scheduler: Scheduler, cap: PassCap) -> None:
        self._trainer, self._scheduler, self._cap = trainer, scheduler, cap
        wrap_method(trainer, SCORES, self._score)

    def _score(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if torch.is_grad_enabled() or not (trainer.model.training and self._cap.training):
            return stock(*args, **kwargs)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        rows, length = given["input_ids"].shape
        if given.get("pixel_values") is not None or training_refusal(trainer, self._scheduler.find_models()):
            length = self._cap.training
        (length,) = most_on_any_rank(trainer, [length])
        size = min(self._cap.training // length, rows)  # the rows are padded already, so they can't change each other
        if size > (given.get("batch_size") or rows):
            try:
                scores = stock(**given | {"batch_size": size})
            except Exception as error:
                if trainer.args.world_size > 1 or not is_out_of_memory(error):
                    raise
                self._scheduler.record.count("a larger batch of completions ran out of memory")
                self._cap.lower(size * length)
            else:
                self._scheduler.record.count()
                return scores
        return stock(*args, **kwargs)
