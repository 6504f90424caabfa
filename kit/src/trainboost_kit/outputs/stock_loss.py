"""Tells a trainer's models when their caller is transformers' or TRL's own loss, so that unread work is skipped."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

from torch import nn

from trainboost_kit.compat.trl_methods import has_trl_loss
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.contracts.trainers import frozen_models, trl_method
from trainboost_kit.outputs.readers import readers_of
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_kit.patching.watchers import find_watched, is_user_code

if TYPE_CHECKING:
    from transformers import Trainer

_TRUST = "_trainboost_stock_loss"


def trust_stock_loss(trainer: "Trainer") -> None:
    """It applies only inside `compute_loss`, so a callback that calls the model still gets every output."""
    if _TRUST not in vars(trainer) and has_trl_loss(trainer) and not is_user_code(trainer.compute_loss):
        vars(trainer)[_TRUST] = _StockLoss(trainer)


class _StockLoss:
    drops_outputs = PerThread(False)

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # Distillation calls the backbones itself, the teachers' too.
        self._others = frozen_models(trainer) if trl_method(trainer.args) == "distillation" else []
        trainer.compute_loss = self._around_loss(trainer.compute_loss)
        if not is_user_code(trainer.prediction_step):
            trainer.prediction_step = self._around_prediction(trainer.prediction_step)

    def _around_loss(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def compute_loss(model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                if (self.drops_outputs or not return_outputs) and self._is_only_reader(model):
                    for readers in filter(None, map(readers_of, (causal_lm(self._trainer.model), *self._others))):
                        stack.enter_context(readers.trusting(dict(inputs)))
                return stock(model, inputs, return_outputs, *args, **kwargs)

        return compute_loss

    def _around_prediction(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def prediction_step(
            model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
        ) -> Any:
            with in_this_thread(self, "drops_outputs", prediction_loss_only):
                return stock(model, inputs, prediction_loss_only, *args, **kwargs)

        return prediction_step

    def _is_only_reader(self, model: nn.Module) -> bool:
        trainer, inner, wrappers = self._trainer, causal_lm(self._trainer.model), [model]
        for wrapper in wrappers:  # such as DDP and PEFT, down to the model itself
            wrappers += [] if wrapper is inner else wrapper.children()
        has_own_loss = trainer.compute_loss_func is not None or is_user_code(trainer.label_smoother)
        return not has_own_loss and find_watched(wrappers) is None
