"""Supervised fine-tuning."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from trainboost_cli.methods.method import Method, Parts
from trainboost_cli.methods.tokenizing import in_batches
from trainboost_cli.methods.trees import TREES, Branch, TreeCollator, fit_rows
from trainboost_kit.compat.trl import prepare_sft_rows
from trainboost_kit.patching.attributes import replacing


class Sft(Method):
    name, config_class, trainer_class, task = "sft", SFTConfig, SFTTrainer, "answers"

    @property
    def update_flags(self) -> list[str]:
        """None beyond those of every method: the rest show in the fingerprint of the tokens and labels."""
        return []

    def template(self, processor: Any, args: SFTConfig) -> str | None:
        with suppress(ValueError):  # TRL has no variant of it
            if args.assistant_only_loss:
                return get_training_chat_template(processor, require_prefix_preservation=False)
        return None

    def tokenize(self, rows: Dataset, processor: Any, args: SFTConfig) -> Dataset:
        uncut = copy.copy(args)
        uncut.max_length, uncut.shuffle_dataset = None, False
        completion_only = args.completion_only_loss
        if completion_only is None:
            completion_only = not {"completion", "completion_mask"}.isdisjoint(next(iter(rows)))
        template = self.template(processor, args)
        uncut.assistant_only_loss = args.assistant_only_loss and marks_answers(processor, template)
        return prepare_sft_rows(SFTTrainer, in_batches(rows), processor, uncut, template, completion_only)

    def build(self, parts: Parts) -> SFTTrainer:
        """TRL would cut a tree by the sum of its branches, so it prepares a stand-in for the rows that hold any."""
        args, in_train, in_held_out = parts.args, _has(parts.train, TREES), _has(parts.held_out, TREES)
        train = _stand_in(parts.train) if in_train else parts.train
        held_out = _each(_stand_in, parts.held_out) if in_held_out else parts.held_out
        needs_markers = not in_train or (not in_held_out and _has(held_out, "tools"))
        with replacing(args, "assistant_only_loss", args.assistant_only_loss and needs_markers):
            trainer = self._trainer(parts._replace(train=train, held_out=held_out))
        if in_train:
            trainer.train_dataset = _prepare_trees(parts, args.packing, parts.train)
        if in_held_out:
            packing = args.packing if args.eval_packing is None else args.eval_packing
            trainer.eval_dataset = _each(partial(_prepare_trees, parts, packing), parts.held_out)
        if in_train or in_held_out:
            trainer.data_collator = TreeCollator(trainer.data_collator)
        return trainer


def marks_answers(processor: Any, template: str | None) -> bool:
    """Whether TRL can mask all but the answers. Where it can't, turn trees label every row."""
    return has_generation_markers(template or processor.chat_template or "")


def _each(function: Callable[[Any], Any], rows: Any) -> Any:
    return {name: function(each) for name, each in rows.items()} if isinstance(rows, dict) else function(rows)


def _has(rows: Any, column: str) -> bool:
    rows = next(iter(rows.values())) if isinstance(rows, dict) else rows
    return rows is not None and column in (rows.column_names or next(iter(rows)))


def _stand_in(rows: Any) -> Any:
    return rows.take(1).map(lambda row: Branch([0, 0], [0, 0])._asdict())


def _prepare_trees(parts: Parts, packing: bool, rows: Any) -> Any:
    args, rows = copy.copy(parts.args), fit_rows(rows, parts.args, packing)
    args.max_length = args.max_length if packing else None
    return prepare_sft_rows(SFTTrainer, rows, parts.processor, args, None, False, packing)


METHOD = Sft()
