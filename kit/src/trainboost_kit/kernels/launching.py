"""Launches Triton kernels with little host time, and never launches a binary that hasn't been checked.

Triton builds one binary for each specialisation: dtypes, constants, and which integers and addresses divide by 16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
from triton.runtime.jit import JITFunction

from trainboost_kit.kernels import first_use


def cdiv(count: int, size: int) -> int:
    """Triton's own takes several microseconds on the host."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def jit(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a kernel that the host launches. Its first argument must be a tensor, or a tuple of them.

    `varying` names the integers that change from batch to batch, so that new values compile nothing.
    Don't annotate integer parameters: `: int` means 32 bits, and hides a stride of 1 from the compiler.
    """

    def decorate(function: Callable[..., None]) -> Any:
        kernel = triton.jit(function, do_not_specialize=varying)
        return CachedKernel(kernel) if isinstance(kernel, JITFunction) else kernel  # TRITON_INTERPRET gives another

    return decorate


class CachedKernel:
    """Launched as Triton's kernels are: `kernel[grid](*arguments)`, on the current device."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        kernel, device = self.kernel, (args[0][0] if type(args[0]) is tuple else args[0]).get_device()
        bound, specialization, options = kernel.device_caches[device][-1](*args, **kwargs)
        key = (self, device, *specialization, *options.items())
        binary = first_use.CHECKED.get(key)
        if binary is None:
            first_use.launch_new(key, partial(kernel.run, *args, grid=grid, warmup=False, **kwargs))
            return
        stream = triton.runtime.driver.active.get_current_stream(device)
        size = (*grid, 1, 1)[:3]
        binary.run(*size, stream, binary.function, binary.packed_metadata, None, None, None, *bound.values())
