"""Stops a run that teaches the model nothing, with the reason, as soon as that is certain."""

from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import ConfigurationError, TrainboostError
from trainboost_cli.run.rewards import RewardWatch
from trainboost_cli.terminal import say
from trainboost_kit.contracts.head import Model

_STEPS_TO_WARN, _STEPS_TO_STOP = 10, 50
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def trained_tensors(model: Model) -> list[Tensor]:
    """This rank's shard of each trained parameter."""
    return [local_part(each.detach()) for each in model.parameters() if each.requires_grad]


def check_flags(args: TrainingArguments) -> None:
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0):
        flag = "--max_steps" if args.max_steps == 0 else "--num_train_epochs"
        raise ConfigurationError(f"{flag} leaves no step, so no weight could change. Raise it.")
    if args.learning_rate <= 0:
        raise ConfigurationError(f"--learning_rate is {args.learning_rate:g}, so no weight could change. Raise it.")


class Learning(TrainerCallback):
    """Checks each step until one has a gradient and changes the weights. Weight decay alone doesn't count."""

    def __init__(self, trainer: Trainer, has_learned: bool) -> None:
        self.has_learned = has_learned
        self._trainer, self._rewards = trainer, RewardWatch(trainer) if hasattr(trainer, "reward_funcs") else None
        self._steps, self._has_gradient, self._has_rate, self._before = 0, False, False, torch.zeros(0)
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *unused: Any, model: Model, optimizer: Any, **kwargs: Any) -> None:
        if not self.has_learned:
            self._before = _checksums(model)
            self._has_rate |= any(group["lr"] is None or group["lr"] > 0 for group in optimizer.param_groups)
            self._has_gradient |= any(local_part(p.grad).any() for p in model.parameters() if p.grad is not None)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Model, **kwargs: Any
    ) -> None:
        if self.has_learned:
            return
        facts = torch.tensor([self._has_gradient, not _checksums(model).equal(self._before)], dtype=torch.float32)
        reason = self._reason(*self._trainer.accelerator.reduce(facts.to(args.device), "sum").bool().tolist())
        self.has_learned, self._steps = reason is None, self._steps + 1
        is_hopeless = self._steps >= _STEPS_TO_STOP and state.global_step > args.get_warmup_steps(state.max_steps)
        if self._steps >= _STEPS_TO_WARN and self._rewards and not self._rewards.has_scored:
            is_hopeless = True
        if reason and (is_hopeless or control.should_training_stop):
            steps = f"{state.global_step} step{'s' * (state.global_step > 1)}"
            raise TrainboostError(f"The model has learned nothing in {steps}, so it isn't saved. {reason}")
        if reason and self._steps == _STEPS_TO_WARN:
            say(f"The model has learned nothing yet, and the run will stop if that goes on. {reason}")

    def _reason(self, has_gradient: bool, has_changed: bool) -> str | None:
        args = self._trainer.args
        if self._rewards and (problem := self._rewards.problem()):
            return problem
        if not has_gradient:
            return "Every gradient was zero. Check that the trained layers run, and that any teacher differs from it."
        if has_changed:
            return None
        if not self._has_rate:
            return "The learning rate was zero throughout, as it is in a warm-up's first step. Lower --warmup_steps."
        if self._trainer.accelerator.optimizer_step_was_skipped:
            return "The gradients overflowed float16, so each update was skipped. Take more steps, or use --bf16."
        return f"The updates are so small that they round away. Raise --learning_rate from {args.learning_rate:g}."


def _checksums(model: Model) -> Tensor:
    """A sum of each trained tensor's bits, so that any change shows."""
    bits = (each.view(_INTEGERS[each.itemsize]) for each in trained_tensors(model))
    return torch.tensor([int(each.sum(dtype=each.dtype)) for each in bits])
