"""Times whole training steps."""

import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from trainboost_devtools.gpu_check import arms, profiling
from trainboost_devtools.gpu_check.autotuning import hasten_autotuning
from trainboost_devtools.gpu_check.hosting import backends_used, forget_timings, slow_paths, strictly
from trainboost_devtools.gpu_check.plan import CheckSettings, step_name
from trainboost_devtools.gpu_check.results import Result, describe, verdict
from trainboost_devtools.gpu_check.scheduler import file_name
from trainboost_devtools.gpu_check.workloads import Workload

_PASSES, _ENOUGH_SECONDS = 5, 1.5
_SHOWN = ("step_ms", "host_ms", "gpu_ms", "launches", "peak_gib", "loss", "gradient_norm")


class Loop:
    """Forward under autocast, backward, and a step of fused AdamW."""

    def __init__(self, name: str, workload: Workload) -> None:
        self.device = workload.settings.device
        self.held_before = torch.cuda.memory_allocated() if self.device == "cuda" else 0  # by an earlier model
        self.arm = arms.build(name, workload)
        self.parameters = [parameter for parameter in self.arm.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-5, fused=True)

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

    def seconds(self, run: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        run()
        self._wait()
        return time.perf_counter() - start

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def time_step(settings: CheckSettings, job: str, arm: str) -> Callable[[], Result]:
    """Compiles on two layers and writes any checkpoint now. The whole model is built in this worker's turn."""
    workload, is_ours = Workload(settings, job), arm.startswith("ours")
    watch: Callable[[], AbstractContextManager[list[str]]] = strictly if is_ours else lambda: nullcontext([])
    forget_tuning = partial(forget_timings, settings) if is_ours else hasten_autotuning()
    if workload.nf4 or arm == "Unsloth":
        workload.checkpoint()
    with watch() as problems, suppress(torch.OutOfMemoryError):  # the GPU is shared, so its turn may still fit
        _rehearse(arm, replace(workload, layers=2))

    def turn() -> Result:
        forget_tuning()
        start, graphs = time.monotonic(), _graphs()
        with watch() as more:
            loop = Loop(arm, workload)
            built = time.monotonic()
            text, figures = _race(loop)
        figures |= {"build_s": built - start, "turn_s": time.monotonic() - start, "late_graphs": _graphs() - graphs}
        if not math.isfinite(figures["loss"] + figures["gradient_norm"]):
            more.append("its first step is not finite")
        if figures["recompiled"]:
            more.append("it compiled while it was timed")
        if framework := loop.arm.framework:
            unused = ["shared_prefixes", *(["gated_mlp"] if workload.is_mixture else [])]
            more += slow_paths(framework, unused)
            text += f" ({backends_used(framework)})"
        result = verdict(text, problems + more, **figures)
        return replace(result, status="note") if result.status == "FAILED" and not is_ours else result

    return turn


def _rehearse(name: str, workload: Workload) -> None:
    loop = Loop(name, workload)
    if name == "stock":  # nothing to compile, and its logits would crowd the others out
        loop.train([{key: value[:1, :8] for key, value in loop.arm.select("padded")[0].items()}])
        return
    for form in loop.arm.forms:
        with suppress(Exception) if loop.arm.framework is None else nullcontext():  # a peer's turn reports it
            loop.train(loop.arm.select(form))


def _race(loop: Loop) -> tuple[str, dict[str, Any]]:
    workload, trials, notes = loop.arm.workload, {}, []
    for form in loop.arm.forms:
        try:
            trials[form] = _trial(loop, form)
            notes.append(f"{form} {trials[form]['trial_ms']:.0f} ms")
        except Exception as error:
            if not trials and form == loop.arm.forms[-1]:
                raise
            traceback.print_exc()
            notes.append(
                f"{form} {'is out of memory' if isinstance(error, torch.OutOfMemoryError) else describe(error)}"
            )
    form = min(trials, key=lambda form: trials[form]["trial_ms"])
    batches = loop.arm.select(form)
    run = partial(loop.train, batches)
    run()
    figures = {**trials[form], "batch": form, **_timed(loop, run, len(batches))}
    tokens = sum(len(row["input_ids"]) for batch in workload.examples() for row in batch) / len(batches)
    figures["tokens_per_second"] = 1e3 * tokens / figures["step_ms"]
    figures["trainable"] = sum(parameter.numel() for parameter in loop.parameters)
    try:
        figures |= _profiled(loop, batches)
    except RuntimeError as error:  # the timing stands without it
        notes.append(f"no profile: {describe(error)}")
    shown = ", ".join(f"{name} {figures[name]:.5g}" for name in _SHOWN if name in figures)
    return f"{figures['tokens_per_second']:,.0f} tokens/s; {shown}; trials: {', '.join(notes)}", figures


def _trial(loop: Loop, form: str) -> dict[str, Any]:
    """The first batch's loss, gradient and time. The weights don't move."""
    first = loop.arm.select(form)[0]
    loss = loop.backward(first).item()
    norm = torch.nn.utils.get_total_norm([each.grad for each in loop.parameters if each.grad is not None]).item()
    repeats = 1 if len(loop.arm.forms) == 1 or loop.arm.workload.settings.small else 2
    seconds = min(loop.seconds(partial(loop.backward, first)) for _ in range(repeats))
    return {"loss": loss, "gradient_norm": norm, "trial_ms": 1e3 * seconds}


def _timed(loop: Loop, run: Callable[[], object], steps: int) -> dict[str, Any]:
    gc.collect()
    gc.freeze()  # a full collection of all that was imported would land in one pass at random
    if loop.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    graphs, times = _graphs(), [loop.seconds(run)]
    while not loop.arm.workload.settings.small and len(times) < (_PASSES if sum(times) < _ENOUGH_SECONDS else 2):
        times.append(loop.seconds(run))
    figures = {"step_ms": 1e3 * statistics.median(times) / steps, "passes_ms": [1e3 * each / steps for each in times]}
    figures["recompiled"] = _graphs() > graphs
    if loop.device == "cuda":
        figures["peak_gib"] = (torch.cuda.max_memory_allocated() - loop.held_before) / 2**30
    return figures


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _profiled(loop: Loop, batches: list[dict[str, Any]]) -> dict[str, float]:
    workload = loop.arm.workload
    trace = profiling.trace(partial(loop.train, batches), len(batches))
    if folder := workload.settings.profiles:
        name, step = step_name(workload.job, loop.arm.name), partial(loop.train, batches[:1])
        parts = [f"{name}\n", trace.top_kernels(), profiling.top_host_ops(step), profiling.top_python_functions(step)]
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{file_name(name)}.txt").write_text("\n".join(parts))
    return trace.figures()
