"""Finds the sizes at which the host is the limit: where the GPU ends a call as soon as the host has launched it."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_LAG = 1.1  # the GPU's time over the host's, above which the GPU is the limit
_VOTES = 2  # one call may have compiled a kernel, or met another process on the GPU


class Pace:
    def __init__(self) -> None:
        self._timed: list[tuple[int, bool]] = []

    def is_host_bound(self, tokens: int) -> bool | None:
        """None until enough calls of about this size have been timed."""
        host = sum(is_host_bound and 2 * size >= tokens for size, is_host_bound in self._timed)
        device = sum(not is_host_bound and size <= 1.25 * tokens for size, is_host_bound in self._timed)
        return None if max(host, device) < _VOTES else host > device

    def time(self, function: Callable[[], T], tokens: int, device: torch.device) -> T:
        """Run it, and wait for the device."""
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        began = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - began
        end.record(stream)
        end.synchronize()
        self._timed.append((tokens, start.elapsed_time(end) / 1000 <= _LAG * seconds))
        return result
