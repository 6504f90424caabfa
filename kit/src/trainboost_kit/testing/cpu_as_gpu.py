"""Registers the CPU as a GPU for a while, so that every kernel chooses its Triton back end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from triton.runtime.jit import JITFunction

from trainboost_kit.kernels import devices
from trainboost_kit.kernels.backends import Backend, Triton
from trainboost_kit.kernels.launching import CachedKernel

H100 = devices.Hardware("sm90", 227 << 10)
_MAX_GRID = (2**31 - 1, 65_535, 65_535)


@contextmanager
def cpu_as_gpu(run: Callable[..., None], hardware: devices.Hardware = H100, checks: bool = True) -> Iterator[None]:
    """`run` takes the place of `JITFunction.run`. Without `checks`, no first-use check runs.

    There are no binaries, so a kernel is checked once for each variant of its arguments.
    """

    def launch(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        if not callable(grid) and any(size > limit for size, limit in zip(grid, _MAX_GRID, strict=False)):
            raise ValueError(f"CUDA can't launch a grid of {grid}.")
        run(kernel, *args, grid=grid, **kwargs)

    devices.describe.cache_clear()
    try:
        with (
            mock.patch.dict(devices.PROBES, cpu=lambda device: replace(hardware)),  # a copy: kernels choose afresh
            mock.patch.multiple(Triton, bind=Backend.bind, checks_each_binary=False, needs_check=checks),
            mock.patch.object(CachedKernel, "__getitem__", lambda self, grid: self.kernel[grid]),
            mock.patch.object(JITFunction, "run", launch),
        ):
            yield
    finally:
        devices.describe.cache_clear()
