"""Times whole training steps."""

import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from trainboost_devtools.gpu_check import profiling
from trainboost_devtools.gpu_check.autotuning import hasten_autotuning
from trainboost_devtools.gpu_check.hosting import (
    backends_used,
    forget_timings,
    is_settled,
    patch_records,
    slow_paths,
    strictly,
)
from trainboost_devtools.gpu_check.loops import Loop, TrainerLoop
from trainboost_devtools.gpu_check.plan import CheckSettings, step_name
from trainboost_devtools.gpu_check.results import Result, describe, verdict
from trainboost_devtools.gpu_check.scheduler import file_name
from trainboost_devtools.gpu_check.workloads import Workload

_PASSES, _ENOUGH_SECONDS, _MOST_FIRST_PASSES = 5, 1.5, 6
_SHOWN = ("step_ms", "host_ms", "gpu_ms", "launches", "peak_gib", "loss", "gradient_norm")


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
            loop = (TrainerLoop if workload.has_trainer else Loop)(arm, workload)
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
            if workload.has_trainer and "merging" not in patch_records(framework):
                more.append("the microbatches weren't merged")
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
    figures = {**trials[form], "batch": form, "trainable": sum(parameter.numel() for parameter in loop.parameters)}

    def script() -> Iterator[None]:
        yield from _first_passes(loop)
        figures.update((yield from _timed(loop, steps)))
        try:
            figures.update((yield from _profiled(loop, steps)))
        except RuntimeError as error:  # the timing stands without it
            notes.append(f"no profile: {describe(error)}")

    steps = len(workload.examples())
    figures |= loop.follow(script(), form)
    figures["tokens_per_second"] = 1e3 * workload.tokens_in_a_step / figures["step_ms"]
    shown = ", ".join(f"{name} {figures[name]:.5g}" for name in _SHOWN if name in figures)
    return f"{figures['tokens_per_second']:,.0f} tokens/s; {shown}; trials: {', '.join(notes)}", figures


def _trial(loop: Loop, form: str) -> dict[str, Any]:
    """The first batch's loss, gradient and time. The weights don't move."""
    first = loop.arm.select(form)[0]
    loss = loop.backward(first).item()
    norm = torch.nn.utils.get_total_norm([each.grad for each in loop.parameters if each.grad is not None]).item()
    repeats = 1 if len(loop.arm.forms) == 1 or loop.arm.workload.settings.small else 2
    times = [loop.now()]
    for _ in range(repeats):
        loop.backward(first)
        times.append(loop.now())
    return {"loss": loss, "gradient_norm": norm, "trial_ms": 1e3 * min(end - start for start, end in pairwise(times))}


def _first_passes(loop: Loop) -> Iterator[None]:
    """One, or as many as it takes to capture and check every CUDA graph."""
    if loop.device == "cuda":
        torch.cuda.empty_cache()  # of the trials
    for _ in range(_MOST_FIRST_PASSES):
        yield
        if loop.arm.framework is None or is_settled(loop.arm.framework):
            return


def _timed(loop: Loop, steps: int) -> Generator[None, None, dict[str, Any]]:
    gc.collect()
    gc.freeze()  # a full collection of all that was imported would land in one pass at random
    if loop.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    graphs, times = _graphs(), list[float]()
    while len(times) < (1 if loop.arm.workload.settings.small else _PASSES if sum(times) < _ENOUGH_SECONDS else 2):
        start = loop.now()
        yield
        times.append(loop.now() - start)
    figures = {"step_ms": 1e3 * statistics.median(times) / steps, "passes_ms": [1e3 * each / steps for each in times]}
    figures["recompiled"] = _graphs() > graphs
    if loop.device == "cuda":
        figures["peak_gib"] = (torch.cuda.max_memory_allocated() - loop.held_before) / 2**30
        figures["reserved_gib"] = (torch.cuda.max_memory_reserved() - loop.held_before) / 2**30
    return figures


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _profiled(loop: Loop, steps: int) -> Generator[None, None, dict[str, float]]:
    workload = loop.arm.workload
    trace = yield from profiling.trace(steps)
    if folder := workload.settings.profiles:
        name = step_name(workload.job, loop.arm.name)
        ops, functions = (yield from profiling.top_host_ops(steps)), (yield from profiling.top_python_functions(steps))
        parts = [f"{name}\n", trace.top_kernels(), ops, functions]
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{file_name(name)}.txt").write_text("\n".join(parts))
    return trace.figures()
