"""The private names of TRL, and of the data sets that it takes."""

from types import SimpleNamespace
from typing import Any

HEAD_SWITCH = "_use_triton"
"""The global that TRL's head reads only to choose between scoring the labelled tokens and scoring all."""


def prepare_sft_rows(
    trainer_class: Any, rows: Any, processor: Any, args: Any, chat_template: str | None, completion_only: bool
) -> Any:
    """`SFTTrainer`'s tokenising, without a trainer, since making one takes a model."""
    tokenizer = getattr(processor, "tokenizer", processor)
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=chat_template, completion_only_loss=completion_only)
    return trainer_class._prepare_dataset(trainer, rows, processor, args, False, None, "train")


def trained_tokens(trainer: Any) -> int:
    """So far, over all ranks."""
    return trainer._total_train_tokens


def fingerprint(dataset: Any) -> str:
    return dataset._fingerprint
