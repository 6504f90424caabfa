"""Makes evaluation count every held-out row once, so that its figures are the same on any number of ranks.

A mixture's sources are evaluated in turn, and the overall figures are made from theirs.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState

from trainboost_cli.credentials import hide_secrets
from trainboost_cli.methods.method import Method
from trainboost_cli.methods.offline import OfflineMethod
from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.compat.trl import pending_metrics
from trainboost_kit.patching.attributes import replacing


def count_each_row_once(trainer: Trainer, method: Method) -> None:
    trainer.get_eval_dataloader = partial(_with_last_batch, trainer, trainer.get_eval_dataloader)
    rows = trainer.eval_dataset
    if isinstance(rows, dict):
        wrap_method(trainer, "evaluate", partial(_by_source, trainer, method))
        rows = next(iter(rows.values()))
    if not hasattr(rows, "__len__"):
        return
    if isinstance(method, OfflineMethod):
        _WeightedBatches(trainer)
    elif method.is_supervised and trainer.args.world_size > 1:
        trainer.prediction_step = partial(_without_repeats, trainer, trainer.prediction_step)


def _by_source(
    trainer: Trainer, method: Method, stock: Callable[..., dict[str, Any]], **options: Any
) -> dict[str, Any]:
    """Callbacks see one evaluation. Each source weighs as its rows, as each batch does in the trainer's own mean."""
    args, handler, found, sizes = trainer.args, trainer.callback_handler, {}, {}

    def unheard(*unused: Any, **kwargs: Any) -> TrainerControl:
        return trainer.control

    with replacing(handler, "on_log", unheard), replacing(handler, "on_evaluate", unheard):
        for name, rows in trainer.eval_dataset.items():
            # Persistent workers would keep the first source's loader.
            with replacing(trainer, "eval_dataset", rows), replacing(args, "dataloader_persistent_workers", False):
                found[name] = stock(**options)
            sizes[name] = len(rows) if hasattr(rows, "__len__") else sum(1 for _ in rows)
            trainer.state.log_history.pop()
    logs = {}
    for key in dict.fromkeys(key for each in found.values() for key in each if is_figure(key)):
        if values := {name: each[key] for name, each in found.items() if each.get(key) is not None}:
            logs[key] = fmean(values.values(), [sizes[name] for name in values])
    for name, each in found.items():
        logs |= {source_key(name, key): each[f"eval_{key}"] for key in method.figures.values() if f"eval_{key}" in each}
    trainer.log(logs)
    trainer.control = handler.on_evaluate(args, trainer.state, trainer.control, logs)
    return logs


def source_key(source: str | None, key: str) -> str:
    """As transformers names the figures of several data sets. With no source, it is that of them all."""
    return f"eval_{hide_secrets(source)}_{key}" if source else f"eval_{key}"


def held_out_figures(method: Method, logs: Mapping[str, Any], source: str | None = None) -> dict[str, float]:
    found = {name: logs.get(source_key(source, key)) for name, key in method.figures.items()}
    return {name: value for name, value in found.items() if value is not None}


def is_figure(key: str) -> bool:
    """Whether this entry of a log tells how the model did on the held-out rows, and not how the evaluation ran."""
    return key.startswith("eval_") and not key.endswith(("runtime", "_per_second", "preparation_time", "num_tokens"))


def evaluations_of(state: TrainerState) -> dict[int, dict[str, float]]:
    """The held-out figures by step. Where a step's weights were evaluated again, the first value counts."""
    found: dict[int, dict[str, float]] = {}
    for entry in state.log_history:
        if figures := {key: value for key, value in entry.items() if is_figure(key) and value is not None}:
            found[entry["step"]] = figures | found.get(entry["step"], {})
    return found


def _with_last_batch(trainer: Trainer, stock: Callable[..., Any], *args: Any) -> Any:
    """The evaluation loader, in order and with its last batch, whatever training's settings are."""
    flags = trainer.args
    with replacing(flags, "dataloader_drop_last", False), replacing(flags, "train_sampling_strategy", "sequential"):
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


class _WeightedBatches:
    """Weights each batch by its rows, for trainers that log a plain mean over batches, however small the last is.

    They gather each row's reward, so all ranks need batches of one size. Every rank runs those that are left over.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._stock_step = trainer, trainer.prediction_step
        self._weights: Iterator[int] = iter(())
        trainer.get_eval_dataloader, trainer.prediction_step = self._loader, self._step

    def _loader(self, *unused: Any) -> DataLoader[Any]:
        rows, args = self._trainer.eval_dataset, self._trainer.args
        size, together = args.per_device_eval_batch_size, args.per_device_eval_batch_size * args.world_size
        # KTO averages its KL term over the ranks' batches, so there every rank runs every batch.
        shared = 0 if getattr(self._trainer, "calculate_KL", False) else len(rows) - len(rows) % together
        own = [range(start, start + size) for start in range(args.process_index * size, shared, together)]
        rest = [range(start, min(start + size, len(rows))) for start in range(shared, len(rows), size)]
        self._weights = iter([together] * len(own) + [len(each) for each in rest])
        batches = [list(each) for each in own + rest]
        return DataLoader(rows, batch_sampler=batches, collate_fn=self._trainer.data_collator)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        metrics, weight = pending_metrics(self._trainer, "eval"), next(self._weights)
        before = {name: len(values) for name, values in metrics.items()}
        result = self._stock_step(*args, **kwargs)
        metrics["loss"].append(self._trainer.accelerator.reduce(result[0], "mean").item())  # replaces the trainer's own
        for name, values in metrics.items():
            values += values[before.get(name, 0) :] * (weight - 1)
        return result
