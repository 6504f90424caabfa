"""The private names of transformers' `Trainer`."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import transformers.trainer
from torch import Tensor
from transformers import Trainer, TrainingArguments

METHODS = {
    "output_dir": "_get_output_dir",
    "save": "_save",
    "save_checkpoint": "_save_checkpoint",
    "save_optimizer": "_save_optimizer_and_scheduler",
    "push_checkpoint": "_push_from_checkpoint",
    "rewards": "_calculate_rewards",  # of TRL's online trainers
    "load_checkpoint": "_load_from_checkpoint",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "load_rng_state": "_load_rng_state",
    "load_best_model": "_load_best_model",
    "train_sampler": "_get_train_sampler",
}


def method(trainer: Trainer, name: str) -> Callable[..., Any]:
    """One of `METHODS`, by our name for it."""
    return getattr(trainer, METHODS[name])


def rebind(trainer: Trainer, name: str, function: Callable[..., Any]) -> None:
    """On this instance alone."""
    setattr(trainer, METHODS[name], function)


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On this instance alone, have a public method run `wrapper(stock, ...)`."""
    stock = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, stock), stock))


def is_rebound(trainer: Trainer, name: str) -> bool:
    return METHODS[name] in vars(trainer)


def loss_since_last_log(trainer: Trainer) -> Tensor:
    return trainer._tr_loss


def act_on_control(trainer: Trainer) -> None:
    """Evaluate and save if `trainer.control` asks for that, as after a step."""
    trainer.control.should_log = False
    trainer._maybe_log_save_evaluate(trainer._tr_loss, None, trainer.model_wrapped, None, trainer.state.epoch, None, 0)


def hub_api() -> Any:
    """The client that the trainer itself uploads with."""
    return transformers.trainer.hf_api()


def leave_norm_to_accelerator(trainer: Trainer) -> None:
    """With gradients on several meshes, the trainer would take their norm itself."""
    trainer._mixed_mesh_grads = False


def use_one_gpu(args: TrainingArguments) -> None:
    """With more, the trainer would multiply the batch and use nn.DataParallel, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)
