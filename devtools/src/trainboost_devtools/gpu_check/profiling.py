"""Splits a step into the host's time and the GPU's, and lists where each goes.

Each profiler is a part of a loop's script: it yields once, for a pass of `steps` steps.
"""

import cProfile
import time
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_LONGEST_CALL_NS = 30_000  # a call of CUDA's API that takes longer is waiting for the GPU, or for room in its queue
_LISTED = 45


@dataclass
class Trace:
    """A profile of `steps` steps."""

    steps: int
    nanoseconds: int
    kernels: list[Any]
    calls: list[Any]

    def figures(self) -> dict[str, float]:
        if not self.kernels:  # this machine's profiler can't see the GPU
            return {}
        waited = time_waited((call.start_ns(), call.start_ns() + call.duration_ns()) for call in self.calls)
        return {
            "gpu_ms": sum(kernel.duration_ns() for kernel in self.kernels) / self.steps / 1e6,
            "host_ms": (self.nanoseconds - waited) / self.steps / 1e6,
            "launches": len(self.kernels) / self.steps,
        }

    def top_kernels(self) -> str:
        times, counts = Counter[str](), Counter[str]()
        for kernel in self.kernels:
            times[kernel.name()] += kernel.duration_ns()
            counts[kernel.name()] += 1
        rows = [(total / self.steps / 1e6, counts[name] / self.steps, name) for name, total in times.most_common()]
        return _listing("Kernels", rows)


def trace(steps: int) -> Generator[None, None, Trace]:
    """Only CUDA's own events are recorded, which slows the host by a few microseconds for each launch."""
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return Trace(steps, 0, [], [])
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.synchronize()
        start = time.perf_counter_ns()
        yield
        torch.cuda.synchronize()
        elapsed = time.perf_counter_ns() - start
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` takes seconds to build its tree
    kernels = [each for each in events if each.device_type() == DeviceType.CUDA and not each.is_user_annotation()]
    calls = [each for each in events if each.device_type() == DeviceType.CPU and each.name().startswith("cu")]
    return Trace(steps, elapsed, kernels, calls)


def time_waited(calls: Iterable[tuple[int, int]]) -> int:
    """What these calls, as (start, end), took beyond a launch's usual time. Calls may nest."""
    total = reached = 0
    for start, end in sorted(calls):
        total += max(0, end - max(start + _LONGEST_CALL_NS, reached))
        reached = max(reached, end)
    return total


def top_host_ops(steps: int) -> Generator[None, None, str]:
    """torch's ops and autograd's nodes in one step, by their own time. A node's includes its Python code."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield
    rows = [(each.self_cpu_time_total / 1e3 / steps, each.count / steps, each.key) for each in profiler.key_averages()]
    return _listing("Ops on the host", sorted(rows, reverse=True))


def top_python_functions(steps: int) -> Generator[None, None, str]:
    """By their own time, which the profiler about doubles."""
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:  # to see backward too
        yield
    profiler.create_stats()
    rows = [
        (1e3 * seconds / steps, calls / steps, f"{name} ({Path(file).name}:{line})")
        for (file, line, name), (calls, _, seconds, *_) in profiler.stats.items()
    ]
    return _listing("Python functions", sorted(rows, reverse=True))


def _listing(title: str, rows: list[tuple[float, float, str]]) -> str:
    lines = [f"{ms:9.3f} {count:7.0f}  {name[:130]}" for ms, count, name in rows[:_LISTED]]
    return "\n".join([f"{title}: {sum(row[0] for row in rows):.1f} ms a step", "       ms   calls", *lines, ""])
