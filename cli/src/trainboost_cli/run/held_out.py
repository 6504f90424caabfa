"""Has evaluation count every held-out row once, so that its loss is the same on any number of ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from trainboost_kit.host.staging import setting


def count_each_row_once(trainer: Trainer) -> None:
    trainer.get_eval_dataloader = partial(_with_last_batch, trainer, trainer.get_eval_dataloader)
    if trainer.args.world_size > 1 and hasattr(trainer.eval_dataset, "__len__"):
        trainer.prediction_step = partial(_without_repeats, trainer, trainer.prediction_step)


def _with_last_batch(trainer: Trainer, stock: Callable[..., Any], *args: Any) -> Any:
    """Batches are also in order, whatever training's sampler is."""
    with setting(trainer.args, dataloader_drop_last=False, train_sampling_strategy="sequential"):
        return stock(*args)


def _without_repeats(
    trainer: Trainer, stock: Callable[..., Any], model: Any, inputs: Any, *more: Any, **named: Any
) -> Any:
    """accelerate fills the last batch with rows from the start. It later drops their count, but not their loss."""
    rows, args = trainer.eval_dataset, trainer.args
    whole_batches, rest = divmod(len(rows), args.per_device_eval_batch_size)
    is_mine = whole_batches % args.world_size == args.process_index
    if rest and is_mine and trainer.accelerator.gradient_state.end_of_dataloader:
        inputs = trainer.data_collator([rows[at] for at in range(len(rows) - rest, len(rows))])
    return stock(model, inputs, *more, **named)
