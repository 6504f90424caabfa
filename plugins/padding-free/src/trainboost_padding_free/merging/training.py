"""Merges the microbatches of each step. The trainer's own loop, `training_step` and `compute_loss` run for each."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import TrainerControl

from trainboost import PatchRecord
from trainboost_kit.compat import trl_methods as trl
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.contracts.trainers import generates
from trainboost_kit.host.memory import is_out_of_memory
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.state import current_state
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.merging.cap import MergedPasses, PassCap
from trainboost_padding_free.merging.passes import Pass
from trainboost_padding_free.merging.refusals import has_substep_callback, training_refusal
from trainboost_padding_free.merging.schedule import Scheduler
from trainboost_padding_free.merging.skipping import SkippingPass, UnexpectedGradient, has_other_terms, row_needs
from trainboost_padding_free.merging.step_start import StepStart


@dataclass
class _Step:
    length: int
    batches: list[Any]
    """The microbatches, as far as they are known. An online trainer generates its own as it goes."""
    index: int = 0
    """Of the microbatch that is running, or runs next."""
    passes: deque[Pass | None] = field(default_factory=deque)
    """For the microbatches to come."""
    current: Pass | None = None
    is_scheduled: bool = False
    start: StepStart | None = None
    tallies: tuple[int, trl.Tallies] | None = None
    """The latest microbatch to have begun, and what the trainer had counted by then."""
    skipped_rows: int = 0
    """In the passes that have finished."""


class MergedSteps:
    skipping: PatchRecord | None = None
    """Counts the rows that get no backward, if that is on."""

    def __init__(self, trainer: Any, scheduler: Scheduler, cap: PassCap | None) -> None:
        """Without a `cap`, each microbatch runs alone."""
        self._trainer, self._scheduler, self._cap = trainer, scheduler, cap
        self._step: _Step | None = None
        self._running: _Step | None = None
        """The step, while one of its microbatches runs. `_step` holds it between them."""
        self._refusal: str | None = None
        self._skipping_refusal: str | None = None
        wrap_method(trainer, "get_batch_samples", self._get_batch_samples)
        wrap_method(trainer, "training_step", self._training_step)
        wrap_method(trainer, "compute_loss", self._compute_loss)
        wrap_method(trainer.callback_handler, "on_substep_end", self._on_substep_end)
        self._flops_per_token: int | None = None
        if not is_user_code(trainer.floating_point_ops):
            wrap_method(trainer, "floating_point_ops", self._floating_point_ops)

    def _get_batch_samples(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._step = self._flops_per_token = None
        batches, count = stock(*args, **kwargs)
        if len(batches) > 1 or (batches and self.skipping):
            self._step = _Step(len(batches), [] if generates(self._trainer.args) else [*batches])
        return batches, count

    def _training_step(self, stock: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := self._step) is None:
            return stock(model, inputs, *args, **kwargs)
        self._step = None  # after an error, nothing of the step is left
        own, is_redoing = step.index, False
        while step.index <= own:
            try:
                with ExitStack() as stack:
                    stack.enter_context(replacing(self, "_running", step))
                    if step.current and not has_substep_callback(self._trainer):
                        stack.enter_context(replacing(model, "train", _keep_training))
                    batch = self._again(step, stack) if is_redoing else inputs
                    loss = stock(model, batch, *args, **kwargs)
                if step.current and step.current.is_at_end:
                    self._finish_pass(step)
                step.index += 1
            except Exception as error:
                if not (step.start and step.current and self._recover(error, step.current)):
                    raise
                self._start_over(step, step.start)
                is_redoing = True
        # The loop may update earlier than expected, if someone took microbatches out of the list that it was given.
        if step.index == step.length or (self._trainer.is_in_train and self._trainer.accelerator.sync_gradients):
            self._finish_pass(step)
            if self.skipping and not has_other_terms(self._trainer):
                self.skipping.calls += step.skipped_rows
                self.skipping.rows += sum(len(each["advantages"]) for each in step.batches)
        else:
            self._step = step
        return loss

    def _compute_loss(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (step := self._running) is None:
            return stock(*args, **kwargs)
        if not step.passes:
            self._schedule(step)
        step.current = step.passes.popleft() if step.passes else None
        if step.current and step.start and (step.tallies is None or step.tallies[0] < step.index):
            step.tallies = step.index, trl.Tallies(self._trainer, "train")
        with step.current.next_microbatch() if step.current else nullcontext():
            return stock(*args, **kwargs)

    def _floating_point_ops(self, stock: Callable[..., int], inputs: Any) -> int:
        """Stock walks every module to count the parameters, for each microbatch. Once a pass is enough."""
        rate, self._flops_per_token = self._flops_per_token, None
        flops = stock(inputs) if rate is None else rate * inputs["input_ids"].numel()
        if self._step and self._step.current and not generates(self._trainer.args):
            self._flops_per_token = flops // inputs["input_ids"].numel()
        return flops

    def _schedule(self, step: _Step) -> None:
        trainer, cap = self._trainer, self._cap.training if self._cap else 0
        if step.index == len(step.batches):
            step.batches += trl.generated_batches(trainer)[: step.length - step.index]
        batches, step.is_scheduled = step.batches[step.index :], True
        needs = row_needs(trainer, batches) if self.skipping and not has_other_terms(trainer) else []
        # Only a resume that found no record leaves a cap of 0 for evaluation.
        if trainer.state.stateful_callbacks.get(MergedPasses.__name__, {}).get("evaluation") == 0:
            self._skipping_refusal = "the run began without skipping, and a resume keeps to that"
        if self._cap and not cap and step.length > 1:
            self._scheduler.record.fallbacks[self._cap.reason] += len(batches)
        if step.start is None and trainer.args.world_size == 1 and (cap or self.skipping):  # ranks can't start over
            step.start = StepStart(trainer.model, trainer.args.device)
        if step.start:
            step.start.keep_random_state(step.index)
        passes: list[Pass | None] = [None] * len(batches)
        if (merges := cap and len(batches) > 1) or needs:
            models = self._scheduler.find_models(trainer.model_wrapped)
            microbatches = self._scheduler.read(batches, self._refusal or training_refusal(trainer, models))
            passes = self._scheduler.passes(microbatches, cap) if merges else passes
        while self.skipping and (at := len(step.passes)) < len(needs):
            whole = passes[at] or Pass([microbatches[at].calls], models, self.skipping)
            own, found = needs[at : at + len(whole.microbatches)], passes[at]
            if not (reason := microbatches[at].reason or self._skipping_refusal):
                found = SkippingPass(trainer, whole, own)
            elif any(map(any, own)):
                self.skipping.count(reason)
            step.passes += [found] * len(own)
        step.passes += passes[len(step.passes) :]

    def _finish_pass(self, step: _Step) -> None:
        if step.current:
            step.current.finish()
            step.skipped_rows += step.current.skipped_rows
        step.current = None

    def _recover(self, error: Exception, failed: Pass) -> bool:
        """Removes the error's cause, if that can be done."""
        if isinstance(error, UnexpectedGradient):
            self._skipping_refusal = "the loss gave a gradient to a row whose advantage is zero"
        elif not is_out_of_memory(error):
            return False
        elif self._cap and len(failed.microbatches) > 1:
            self._scheduler.record.count("a merged pass ran out of memory, so its step ran again in smaller ones")
            self._cap.lower(failed.tokens)
        else:
            self._skipping_refusal = "a microbatch ran out of memory"
        return True

    def _start_over(self, step: _Step, start: StepStart) -> None:
        step.index, step.current, step.skipped_rows = 0, None, 0
        step.passes.clear()
        start.restore_gradients()

    def _again(self, step: _Step, stack: ExitStack) -> Any:
        """The inputs of a microbatch that has run before. Only the one that failed adds to the trainer's counts."""
        assert step.start is not None
        assert step.tallies is not None
        failed, tallies = step.tallies
        if step.index == 0:
            gc.collect()  # the error's frames may hold the failed pass's graph in a cycle
        step.start.restore_random_state(step.index)
        tallies.restore(microbatches_back=failed - step.index)
        if generates(self._trainer.args):
            stack.enter_context(replacing(self._trainer, trl.PREPARE_INPUTS, lambda inputs: inputs))
        return step.batches[step.index]

    def _on_substep_end(self, stock: Callable[..., TrainerControl], *args: Any, **kwargs: Any) -> TrainerControl:
        """Between the microbatches of a pass, the gradients are incomplete. Whoever could see that ends the pass."""
        if (step := self._step) is None:
            return stock(*args, **kwargs)
        if self._cap and not step.is_scheduled:
            self._scheduler.record.count("the trainer has a training_step or compute_loss of your own")
        with self._watching_model(step) if step.current and has_substep_callback(self._trainer) else nullcontext():
            control = stock(*args, **kwargs)
        if control.should_epoch_stop or control.should_training_stop:
            self._finish_pass(step)
            self._step = None
        return control

    @contextmanager
    def _watching_model(self, step: _Step) -> Iterator[None]:
        """Stops merging before a parameter is used within this, or after any other change to the model."""
        state = current_state(causal_lm(self._trainer.model))
        in_training = [each for each in state.modules if each.training]

        def stop_merging() -> None:
            if step.current is None:
                return
            self._refusal = "a callback of yours uses the model or its gradients between microbatches"
            step.passes = deque([None] * len(step.passes))
            with ExitStack() as stack:
                for each in in_training:  # after `model.eval()`, checkpoints would be recomputed without their dropout
                    stack.enter_context(replacing(each, "training", True))
                self._finish_pass(step)

        with _BeforeParameterUse(stop_merging):
            yield
        if not state.is_current():
            stop_merging()


def _keep_training() -> None:
    """In place of `model.train()` within a pass, where it would walk every module and change nothing."""


class _BeforeParameterUse(TorchFunctionMode):
    """Calls `notify` before anything is done with a parameter, a read of its `grad` included."""

    def __init__(self, notify: Callable[[], None]) -> None:
        super().__init__()
        self._notify = notify

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(each, nn.Parameter) for each in tree_leaves((args, kwargs))):
            self._notify()
        return func(*args, **(kwargs or {}))
