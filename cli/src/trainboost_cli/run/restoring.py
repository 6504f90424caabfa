"""Corrects the trainer on a resume, where it ignores some flags, skips an evaluation and reads a stream only once."""

import warnings
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import DefaultFlowCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import OPTIMIZER_KEYS, changed_values
from trainboost_cli.run.early_stopping import best_key
from trainboost_cli.run.held_out import evaluations_of
from trainboost_cli.run.output import is_complete
from trainboost_cli.terminal import say
from trainboost_kit.compat import trainer as internals
from trainboost_kit.contracts.capabilities import RANKS_MANIFEST
from trainboost_kit.models.weights_files import read_entries

_GROUP_KEYS = {"weight_decay": "weight_decay", "adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}


def prepare_to_resume(trainer: Trainer, values: Mapping[str, Any], has_other_held_out: bool) -> None:
    _apply_optimizer_flags(trainer, [name for name in OPTIMIZER_KEYS if values[name] is not None])
    trainer.add_callback(_Intervals(changed_values(values)))
    trainer.add_callback(_BestCheckpoint(has_other_held_out))
    _find_place_in_stream(trainer)
    _evaluate_if_due(trainer)


def load_renamed_weights(trainer: Trainer) -> None:
    """Some models, such as Mixtral, are saved under other names than they have in memory.

    The trainer would skip those tensors with a warning, both on a resume and when it loads the best checkpoint.
    """
    if trainer.args.fsdp or trainer.args.deepspeed:  # they have files of their own
        return
    model = trainer.model
    resume, best = internals.method(trainer, "load_checkpoint"), internals.method(trainer, "load_best_model")

    def load(checkpoint: str, stock: Callable[[], None]) -> None:
        folder = Path(checkpoint)
        is_plain = any(folder.glob("model*.safetensors")) and not (folder / RANKS_MANIFEST).exists()
        if is_plain and read_entries(checkpoint).keys() - model.state_dict().keys():
            widest = max((each.dtype for each in model.parameters()), key=lambda dtype: dtype.itemsize)
            saved = type(model).from_pretrained(checkpoint, config=deepcopy(model.config), dtype=widest)
            model.load_state_dict(saved.state_dict())
        else:
            stock()

    internals.rebind(trainer, "load_checkpoint", lambda name, *more: load(name, partial(resume, name, *more)))
    internals.rebind(trainer, "load_best_model", lambda: load(trainer.state.best_model_checkpoint, best))


def _apply_optimizer_flags(trainer: Trainer, given: Collection[str]) -> None:
    """The flags that were `given` win over the checkpoint's values. The others keep those."""
    stock = internals.method(trainer, "load_optimizer")

    def load(checkpoint: str | None) -> None:
        asked = [dict(group) for group in trainer.optimizer.param_groups]
        stock(checkpoint)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        changes: dict[str, None] = {}
        for at, (group, wanted) in enumerate(zip(trainer.optimizer.param_groups, asked, strict=True)):
            for flag, key in _GROUP_KEYS.items():
                value = _merged(flag, group.get(key), wanted.get(key))
                if flag in given and key in wanted and value != group[key]:
                    changes[f"--{flag} is now {getattr(trainer.args, flag)}."], group[key] = None, value
            rate = trainer.args.learning_rate
            # Other schedules follow a metric, and `JobRecord` refuses another rate for them.
            if "learning_rate" in given and isinstance(scheduler, LambdaLR) and (before := group["initial_lr"]) != rate:
                changes[f"--learning_rate was {before}, and is now {rate}."] = None
                group["initial_lr"] = scheduler.base_lrs[at] = rate
        if isinstance(scheduler, LambdaLR):  # the next step's rate, as this run's schedule has it
            scheduler.last_epoch -= 1
            with warnings.catch_warnings(action="ignore"):  # that no optimizer step came first
                scheduler.step()
        say("\n".join(changes))

    internals.rebind(trainer, "load_optimizer", load)


class _Intervals(TrainerCallback):
    """Makes `save_steps`, `logging_steps` and `eval_steps`, if they were `given`, win over the checkpoint's."""

    def __init__(self, given: Collection[str]) -> None:
        self._names = {"save_steps", "logging_steps", "eval_steps"}.intersection(given)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        (asked := TrainerState()).compute_steps(args, state.max_steps)
        vars(state).update({name: getattr(asked, name) for name in self._names})


class _BestCheckpoint(TrainerCallback):
    """Finds the best checkpoint in a run that has moved. None has to beat one that is gone, or can't be compared."""

    def __init__(self, has_other_held_out: bool) -> None:
        self._has_other_held_out = has_other_held_out

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        if not (args.load_best_model_at_end and (step := state.best_global_step)):
            return
        if is_complete(here := Path(args.output_dir, f"checkpoint-{step}")):
            state.best_model_checkpoint = str(here)
        if not state.best_model_checkpoint:
            reason = "is gone"
        elif state.global_step >= state.max_steps:  # no step is left to choose from
            return
        elif self._has_other_held_out:
            reason = "was chosen on other held-out rows"
        elif evaluations_of(state).get(step, {}).get(best_key(args)) != state.best_metric:
            reason = "was chosen by another figure"
        else:
            return
        say(f"{here.name}, the best so far, {reason}. The best is now chosen among the steps to come.")
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def run_due_evaluation(trainer: Trainer) -> None:
    """Run the evaluation that was due after the checkpoint's step, if the checkpoint was saved before it."""
    args, state, flow = trainer.args, trainer.state, DefaultFlowCallback()
    due = flow.on_step_end(args, state, TrainerControl())
    if not due.should_evaluate and (float(state.epoch).is_integer() or due.should_training_stop):
        due = flow.on_epoch_end(args, state, TrainerControl())
    is_logged = any(each["step"] == state.global_step and "eval_loss" in each for each in state.log_history)
    if due.should_evaluate and not is_logged:
        trainer.control.should_evaluate, trainer.control.should_save = True, due.should_save
        internals.act_on_control(trainer)


def _evaluate_if_due(trainer: Trainer) -> None:
    """Run any due evaluation right after the random state is restored, since an evaluation draws from it."""
    stock = internals.method(trainer, "load_rng_state")

    def load(checkpoint: str | None) -> None:
        stock(checkpoint)
        run_due_evaluation(trainer)

    internals.rebind(trainer, "load_rng_state", load)


def _find_place_in_stream(trainer: Trainer) -> None:
    """Make a resume skip to the right batch of a stream, even in a later pass over it."""
    if hasattr(trainer.train_dataset, "__len__"):
        return
    if hasattr(trainer, "get_resumed_dataloader"):
        trainer.get_resumed_dataloader = partial(_skip, trainer, trainer.get_resumed_dataloader)
    elif not trainer.args.ignore_data_skip:
        trainer.add_callback(_FirstPassOnly())


class _FirstPassOnly(TrainerCallback):
    """Older transformers would skip the whole stream, and then start it again."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: Any, **kwargs: Any) -> None:
        earlier = (state.global_step - 1) * args.gradient_accumulation_steps
        if earlier > 0 and sum(1 for _ in islice(kwargs["train_dataloader"], earlier + 1)) <= earlier:
            raise ConfigurationError(
                "The run is past its first pass over a stream, and this transformers can't find its place. "
                "Run: pip install -U transformers. Or add --ignore_data_skip to go on from the stream's start."
            )


def _merged(flag: str, saved: Any, wanted: Any) -> Any:
    if flag.startswith("adam_beta") and saved and wanted:
        return (wanted[0], saved[1]) if flag == "adam_beta1" else (saved[0], wanted[1])
    return wanted


def _skip(trainer: Trainer, stock: Callable[..., Any], loader: Any, batches: int) -> Any:
    count, accumulation = sum(1 for _ in islice(loader, batches)), trainer.args.gradient_accumulation_steps
    steps_in_pass, steps = -(-count // accumulation), batches // accumulation
    if steps <= steps_in_pass:
        return stock(loader, batches)
    if getattr(trainer.args, "shuffle_dataset", False):
        raise ConfigurationError(
            "The run is past its first pass over a shuffled stream, whose order can't be repeated. "
            "Add --ignore_data_skip to go on from the stream's start."
        )
    # At the end of a pass, that whole pass is skipped: the next one then draws its random numbers as it did.
    return stock(loader, (steps % steps_in_pass or steps_in_pass) * accumulation)
