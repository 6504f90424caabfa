"""The host's time apart from the simulator's, and the speed of the simulated device."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainboost_devtools.pretend_gpu.installing import State

_REPLAYING = {time.perf_counter: 0.0, time.process_time: 0.0}


def host_time(clock: Callable[[], float] = time.perf_counter) -> float:
    """`time.perf_counter` or `time.process_time`, stopped while the simulator executes a graph's kernels."""
    return clock() - _REPLAYING[clock]


@contextmanager
def off_host_time() -> Iterator[None]:
    starts = {clock: clock() for clock in _REPLAYING}
    try:
        yield
    finally:
        for clock, start in starts.items():
            _REPLAYING[clock] += clock() - start


@contextmanager
def kernel_time(seconds: float) -> Iterator[None]:
    """Makes each kernel take this long, as events see it. Nothing sleeps: a wait moves the events' clock on."""
    setting = ctypes.c_double.in_dll(State.library, "pretend_kernel_seconds")
    before, setting.value, State.is_slow = setting.value, seconds, bool(seconds)
    try:
        yield
    finally:
        setting.value, State.is_slow = before, bool(before)
