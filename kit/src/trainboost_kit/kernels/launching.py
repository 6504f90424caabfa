"""Launches Triton kernels with little host time, and never launches a binary that hasn't been checked.

Triton builds one binary for each specialisation: dtypes, constants, and which integers and addresses divide by 16.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction

from trainboost_kit.compat.torch import without_torch_function
from trainboost_kit.compat.triton import specialize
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
    A launch is quickest if the constants are the last parameters, and all others are passed by position.
    """

    def decorate(function: Callable[..., None]) -> Any:
        kernel = triton.jit(function, do_not_specialize=varying)
        return CachedKernel(kernel) if isinstance(kernel, JITFunction) else kernel  # TRITON_INTERPRET gives another

    return decorate


class CachedKernel:
    """Launched as Triton's kernels are: `kernel[grid](*arguments)`, on the current device."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        constants = [parameter.is_constexpr for parameter in kernel.params]
        self._first_constant = [*constants, True].index(True)
        self._ends_in_constants = all(constants[self._first_constant :])
        self._seen: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}
        """For each kind of launch so far, its checked binary, and its constants in the order of the parameters."""

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._launch if first_use.STATE.recorder is None else self._record, (*grid, 1, 1)[:3])

    def _record(self, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        recorder = first_use.STATE.recorder
        with without_torch_function():
            launched = self._launch(grid, *args, **kwargs)
        if launched is None:
            recorder.is_complete = False
            return
        binary, device, arguments = launched
        recorder.add(binary.run, (*grid, recorder.add(_driver_of(device)[1], (device,)), *arguments))

    def _launch(self, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> tuple[Any, int, tuple[Any, ...]] | None:
        """Returns the binary, the device and what followed the stream, unless the binary was new."""
        device = (args[0][0] if type(args[0]) is tuple else args[0]).get_device()
        (backend, current_stream), values = _driver_of(device), args[: self._first_constant]
        # Triton's own rules, in one call. They apply to the varying integers too, so a kind never spans two binaries.
        kind = device, specialize(backend, values, False, True, True), args[len(values) :], *kwargs.items()
        if (seen := self._seen.get(kind)) is None:
            bound, specialization, options = self.kernel.device_caches[device][-1](*args, **kwargs)
            key = (self, device, *specialization, *options.items())
            if key not in first_use.CHECKED:
                first_use.launch_new(key, partial(self.kernel.run, *args, grid=grid, warmup=False, **kwargs))
                return None
            seen = first_use.CHECKED[key], tuple(bound.values())[len(values) :]
            if self._ends_in_constants and len(values) == self._first_constant:
                self._seen[kind] = seen
        binary, rest = seen
        arguments = binary.function, binary.packed_metadata, None, None, None, *values, *rest
        binary.run(*grid, current_stream(device), *arguments)
        return binary, device, arguments


@cache
def _driver_of(device: int) -> tuple[Any, Callable[[int], int]]:
    """Triton's compiler for the current device, and the function that finds a device's stream."""
    driver = triton.runtime.driver.active
    return make_backend(driver.get_current_target()), driver.get_current_stream
