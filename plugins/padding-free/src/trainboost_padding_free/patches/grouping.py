"""Keeps the completions of one prompt in one microbatch, where they can share it.

GRPO and RLOO shuffle their rows, and then sort them by length. Within one optimizer step, most losses don't depend on
which microbatch a row is in. The logged means do, so they are recomputed over the trainer's own microbatches, from
the scores that the model has just given.

Merging alone shares a prompt only within a pass, and a pass holds whole microbatches, since a loss needs all its rows.
In this order, a step of several passes has each group in one of them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost_kit.compat import trl_methods as trl
from trainboost_kit.contracts.trainers import trl_method
from trainboost_kit.patching.attributes import replacing

if TYPE_CHECKING:
    from transformers import Trainer

_LOSSES_THAT_SUM_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo", "luspo")


def has_groups_to_keep(args: Any, merges: bool) -> bool:
    """Microbatches of one row share a prompt only if they are merged."""
    if trl_method(args) not in ("grpo", "rloo") or not (merges or args.per_device_train_batch_size > 1):
        return False
    return min(args.steps_per_generation, args.gradient_accumulation_steps) > 1


def keep_groups_together(trainer: "Trainer", record: PatchRecord) -> None:
    permute = trl.stock_permutation(trainer)
    if isinstance(earlier := getattr(permute, "__self__", None), _Grouping):
        earlier.record = record
    elif permute is None or (reason := _fallback_reason(trainer)):
        record.left["microbatches"] = "the trainer orders its rows itself" if permute is None else str(reason)
        return
    else:
        _Grouping(trainer, permute, record)
    record.patched = ["microbatches"]


def _fallback_reason(trainer: Any) -> str | None:
    args = trainer.args
    fewer, more = sorted((args.steps_per_generation, args.gradient_accumulation_steps))
    if more % fewer:
        return "steps_per_generation and the accumulation don't divide each other"
    if not trl.has_trl_loss(trainer):
        return "the trainer has a loss of its own"
    has_bonus = getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False)
    ranks_tokens = getattr(args, "top_entropy_quantile", 1.0) < 1
    sums_rows = getattr(args, "loss_type", "grpo") in _LOSSES_THAT_SUM_OVER_ROWS
    if not sums_rows or has_bonus or ranks_tokens or trainer.aux_loss_enabled:
        return "the loss depends on which rows share a microbatch"
    return None


class _Grouping:
    def __init__(self, trainer: Any, permute: Callable[..., Any], record: PatchRecord) -> None:
        self._trainer, self._permute, self.record = trainer, permute, record
        self._loss, self._score = getattr(trainer, trl.LOSS), getattr(trainer, trl.SCORES)
        self._microbatches = trainer.args.steps_per_generation
        self._per_step = min(self._microbatches, trainer.args.gradient_accumulation_steps)
        """This many consecutive microbatches always fall in one step."""
        self._batch: dict[str, Any] = {}
        """The generated rows, in the trainer's own order."""
        self._order = self._scores = torch.empty(0)
        trl.replace_permutation(trainer, self._reorder)
        setattr(trainer, trl.LOSS, self._compute_loss)

    def _reorder(self, batch: dict[str, Any], order: Tensor) -> dict[str, Any]:
        self._batch = batch = self._permute(batch, order)
        tokens = batch["prompt_ids"].masked_fill(batch["prompt_mask"] == 0, -1).tolist()
        prompts = [[token for token in row if token >= 0] for row in tokens]
        block = len(prompts) // self._microbatches * self._per_step
        order = torch.tensor(sorted(range(len(prompts)), key=lambda row: (row // block, prompts[row])))
        self._order = order.to(batch["completion_ids"].device).view(self._microbatches, -1)
        self._scores = self._order.new_zeros((2, *batch["completion_ids"].shape), dtype=torch.float32)
        self.record.count()
        return self._permute(batch, order)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        trainer = self._trainer
        if not trainer.model.training or not self._batch:
            return self._loss(model, inputs)
        # A step that starts over for lack of memory may return to the rows of an earlier generation.
        if inputs["advantages"] is not trl.generated_batches(trainer)[0]["advantages"]:
            return self._loss(model, inputs)
        index = getattr(trainer, trl.MICROBATCHES_SEEN) % self._microbatches

        def score(*args: Any, **kwargs: Any) -> Any:
            found = self._score(*args, **kwargs)
            self._scores[:, self._order[index], : found[0].shape[1]] = torch.stack(found[:2]).detach().float()
            return found

        unlogged: dict[str, Any] = {"train": defaultdict(list)}
        with replacing(trainer, trl.SCORES, score), replacing(trainer, trl.METRICS, unlogged):
            loss = self._loss(model, inputs)
        if (index + 1) % self._per_step == 0:
            for each in range(index + 1 - self._per_step, index + 1):
                self._log(model, each)
        return loss

    @torch.no_grad()
    def _log(self, model: Any, index: int) -> None:
        size = self._order.shape[1]
        rows = slice(index * size, (index + 1) * size)
        inputs = {name: each[rows] if _has_rows(each) else each for name, each in self._batch.items()}
        scores = self._scores[:, rows]
        # The trainer trims each microbatch, and its means ignore the mask if that leaves one token.
        if not (inputs["completion_mask"][:, 1:].any() or self._trainer.args.pad_to_multiple_of):
            wide = (name for name, each in inputs.items() if getattr(each, "shape", None) == scores.shape[1:])
            inputs, scores = inputs | {name: inputs[name][:, :1] for name in wide}, scores[..., :1]
        with replacing(self._trainer, trl.SCORES, lambda *args, **kwargs: (*scores, None)):
            self._loss(model, inputs)


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
