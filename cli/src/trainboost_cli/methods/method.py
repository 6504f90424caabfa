"""What the commands need to know of a training method."""

from collections.abc import Callable
from dataclasses import dataclass

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments


@dataclass(frozen=True)
class Method:
    name: str
    """That of TRL's command."""
    config_class: type[TrainingArguments]
    trainer_class: type[Trainer]
    tokenize: Callable[[Dataset, PreTrainedTokenizerBase, TrainingArguments], Dataset]
    """Gives rows their `input_ids` and `labels` as the trainer will, but uncut, and without a model."""
    template: Callable[[PreTrainedTokenizerBase, TrainingArguments], str | None]
    """The chat template that the trainer uses in place of the tokenizer's own, if any."""
