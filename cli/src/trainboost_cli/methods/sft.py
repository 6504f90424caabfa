"""Supervised fine-tuning."""

import copy
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trl.chat_template_utils import get_training_chat_template

from trainboost_cli.methods.method import Method
from trainboost_cli.methods.tokenizing import in_batches
from trainboost_kit.compat.trl import prepare_sft_rows


class Sft(Method):
    name, config_class, trainer_class, task = "sft", SFTConfig, SFTTrainer, "answers"

    @property
    def update_flags(self) -> list[str]:
        """None beyond those of every method: the rest show in the fingerprint of the tokens and labels."""
        return []

    def template(self, processor: Any, args: SFTConfig) -> str | None:
        if not args.assistant_only_loss:
            return None
        return get_training_chat_template(processor, require_prefix_preservation=False)

    def tokenize(self, rows: Dataset, processor: Any, args: SFTConfig) -> Dataset:
        uncut = copy.copy(args)
        uncut.max_length, uncut.shuffle_dataset = None, False
        completion_only = args.completion_only_loss
        if completion_only is None:
            completion_only = not {"completion", "completion_mask"}.isdisjoint(next(iter(rows)))
        template = self.template(processor, args)
        return prepare_sft_rows(SFTTrainer, in_batches(rows), processor, uncut, template, completion_only)


METHOD = Sft()
