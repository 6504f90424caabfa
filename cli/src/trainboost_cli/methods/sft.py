"""Supervised fine-tuning."""

import copy

from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer
from trl.chat_template_utils import get_training_chat_template

from trainboost_cli.methods.method import Method
from trainboost_kit.compat.trl import prepare_sft_rows


def _tokenize(rows: Dataset, processor: PreTrainedTokenizerBase, args: SFTConfig) -> Dataset:
    """Tokenise with TRL's own code, so that the trainer finds the result in the cache."""
    uncut = copy.copy(args)
    uncut.max_length, uncut.shuffle_dataset = None, False
    completion_only = args.completion_only_loss
    if completion_only is None:
        completion_only = "completion" in next(iter(rows))
    return prepare_sft_rows(SFTTrainer, rows, processor, uncut, _template(processor, args), completion_only)


def _template(processor: PreTrainedTokenizerBase, args: SFTConfig) -> str | None:
    if not args.assistant_only_loss:
        return None
    return get_training_chat_template(processor, require_prefix_preservation=False)


SFT = Method("sft", SFTConfig, SFTTrainer, _tokenize, _template)
