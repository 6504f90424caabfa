"""The private names of TRL's preference, reinforcement and distillation trainers. Importing this imports no TRL."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from trainboost_kit.compat.rebinding import global_used_by, rebind_all
from trainboost_kit.compat.trl import HEAD_SWITCH, pending_metrics

LOSS, SCORES, PREPARE_INPUTS = "_compute_loss", "_get_per_token_logps_and_entropies", "_prepare_inputs"
METRICS, MICROBATCHES_SEEN = "_metrics", "_step"
_TOKENS = "_total_train_tokens"

_DIVERGENCE_LOSS, _DIVERGENCE, _PERMUTE = (
    "_chunked_divergence_loss",
    "ChunkedDivergenceFunction",
    "permute_sequence_dict",
)


def head_options(forward: Callable[..., Any]) -> dict[str, Any]:
    """What `add_fused_lm_head` was given, and has worked out, when it made this forward."""
    cells = zip(forward.__code__.co_freevars, getattr(forward, "__closure__", None) or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def stock_divergence(trainer: Any) -> Any:
    """The autograd function in the loss of a distillation trainer. None for any other trainer or loss."""
    method = getattr(trainer, LOSS, None)
    loss = global_used_by(method.__func__, _DIVERGENCE_LOSS) if inspect.ismethod(method) else None
    return None if loss is None else global_used_by(loss, _DIVERGENCE)


def replace_divergence(trainer: Any, function: Any) -> None:
    """On this instance alone. `function.apply` then gets only the rows that the loss counts."""
    method = getattr(trainer, LOSS).__func__
    loss = rebind_all(global_used_by(method, _DIVERGENCE_LOSS), {_DIVERGENCE: function, HEAD_SWITCH: lambda _: True})
    setattr(trainer, LOSS, MethodType(rebind_all(method, {_DIVERGENCE_LOSS: loss}), trainer))


def stock_permutation(trainer: Any) -> Callable[..., Any] | None:
    """The function with which an online trainer gives its completions their final order."""
    method = getattr(trainer, PREPARE_INPUTS)
    return global_used_by(method.__func__, _PERMUTE) if inspect.ismethod(method) else None


def replace_permutation(trainer: Any, function: Callable[..., Any]) -> None:
    """On this instance alone."""
    method = getattr(trainer, PREPARE_INPUTS).__func__
    setattr(trainer, PREPARE_INPUTS, MethodType(rebind_all(method, {_PERMUTE: function}), trainer))


def has_trl_loss(trainer: Any) -> bool:
    """Whether neither a subclass nor this instance has changed how the loss is taken."""
    methods = [getattr(trainer, name) for name in ("compute_loss", LOSS, SCORES) if hasattr(trainer, name)]
    return all(getattr(each, "__module__", "").startswith(("trl.trainer.", "transformers.")) for each in methods)


def generated_batches(trainer: Any) -> list[dict[str, Any]]:
    """An online trainer's microbatches, from the one that it is on until it generates again."""
    batches = (trainer._buffered_inputs or []) * getattr(trainer, "num_iterations", 1)
    return batches and batches[trainer._step % len(batches) :]


class Tallies:
    """A copy of what a TRL trainer counts as it takes each loss. Plain `Trainer` counts nothing there."""

    def __init__(self, trainer: Any, mode: str) -> None:
        self._trainer, self._live = trainer, pending_metrics(trainer, mode)
        self._copies = {name: [*values] for name, values in self._live.items()}
        self._counts = {name: value for name, value in vars(trainer).items() if name in (_TOKENS, MICROBATCHES_SEEN)}

    def restore(self, microbatches_back: int = 0) -> None:
        """An online trainer is also put back to a microbatch this much earlier."""
        self._live.clear()
        self._live.update({name: [*values] for name, values in self._copies.items()})
        for name, value in self._counts.items():
            setattr(self._trainer, name, value - microbatches_back if name == MICROBATCHES_SEEN else value)
