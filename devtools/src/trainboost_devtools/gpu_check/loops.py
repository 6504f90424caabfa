"""The two training loops that are timed: a bare one, and transformers' Trainer with accumulation.

Each follows a script: an iterator that yields whenever it wants one more pass over the workload's steps.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from trainboost_devtools.gpu_check import arms
from trainboost_devtools.gpu_check.plan import MICROBATCHES, SHORT_ROWS
from trainboost_devtools.gpu_check.workloads import Workload

_RATE, _MOST_PASSES = 1e-5, 30


class Loop:
    """Forward under autocast, backward, and a step of fused AdamW."""

    def __init__(self, name: str, workload: Workload) -> None:
        self.device = workload.settings.device
        self.held_before = torch.cuda.memory_allocated() if self.device == "cuda" else 0  # by an earlier model
        self.arm = arms.build(name, workload)
        self.parameters = [parameter for parameter in self.arm.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=_RATE, fused=True)

    def backward(self, batch: dict[str, Any]) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, dtype=torch.bfloat16):
            loss = self.arm.model(**batch, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def train(self, batches: list[dict[str, Any]]) -> None:
        for batch in batches:
            self.backward(batch)
            self.optimizer.step()

    def follow(self, script: Iterator[None], form: str) -> dict[str, float]:
        """Gives any figures of the first step that only this loop knows."""
        batches = self.arm.select(form)
        for _ in script:
            self.train(batches)
        return {}

    def now(self) -> float:
        """Once the GPU is idle."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class TrainerLoop(Loop):
    """The Trainer's defaults, which include clipping. Its start-up comes before the script's first pass."""

    def follow(self, script: Iterator[None], form: str) -> dict[str, float]:
        arm, steps = self.arm, self.arm.workload.examples()
        arm.select(form)
        self.optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                per_device_train_batch_size=SHORT_ROWS,
                gradient_accumulation_steps=MICROBATCHES,
                max_steps=_MOST_PASSES * len(steps),
                train_sampling_strategy="sequential",
                bf16=True,
                use_cpu=self.device == "cpu",
                remove_unused_columns=False,
                logging_first_step=True,
                save_strategy="no",
                disable_tqdm=True,
                report_to="none",
            )
            rows: Any = _MOST_PASSES * [row for step in steps for row in step]
            trainer = Trainer(
                arm.model,
                arguments,
                partial(arm.collate, form=form),
                rows,
                callbacks=[_Following(script, len(steps))],
                optimizers=(self.optimizer, None),
            )
            trainer.remove_callback(PrinterCallback)
            if arm.framework:
                arm.framework.prepare(trainer)
            trainer.train()
        first = trainer.state.log_history[0]
        return {"loss": first["loss"], "gradient_norm": first["grad_norm"]}


class _Following(TrainerCallback):
    def __init__(self, script: Iterator[None], steps: int) -> None:
        self._script, self._steps = script, steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._steps == 0:
            control.should_training_stop = next(self._script, True) is True

    on_train_begin = on_step_end
