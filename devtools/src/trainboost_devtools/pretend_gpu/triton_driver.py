"""Stands in for Triton's driver and compiler. Binding, specialising and caching are Triton's own."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from trainboost_devtools.pretend_gpu import counts
from trainboost_devtools.pretend_gpu.installing import State

_INTERPRETING = threading.Lock()  # each device's backward has a thread, and the interpreter has global state
_FOR_GOOD = ExitStack()


class Binary:
    """One specialisation of a kernel, on one device."""

    function = packed_metadata = None

    def __init__(self, kernel: Any, device: int) -> None:
        self.kernel, self.device = kernel, device
        self.name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"

    def launch_metadata(self, *args: Any) -> None:
        pass

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        for each in counts.OPEN:
            each.triton[self.name] += 1
        if x >= 2**31 or max(y, z) > 65535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        if State.has_capture and rest[0] != State.library.pretend_current_stream(self.device):
            raise RuntimeError("The simulated GPU launches Triton's kernels only on the current stream.")
        args = rest[6:]  # after the stream, the function, two metadata and two hooks
        is_stub = State.machine.triton == "stub"
        if (State.has_capture or State.is_slow) and not State.library.pretend_runs_now():
            from trainboost_devtools.pretend_gpu.graphs import record

            self._reach(args)
            record(self.name, None if is_stub else partial(self._interpret, (x, y, z)), *args)
        elif not is_stub:
            self._interpret((x, y, z), *self._reach(args))

    def _reach(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        from torch import Tensor
        from torch.utils._pytree import tree_map_only

        from trainboost_devtools.pretend_gpu.runtime import current_device, host_view

        def reach(tensor: Tensor) -> Tensor:
            if not tensor.get_device() == self.device == current_device():
                raise ValueError(f"Pointer argument on {tensor.device} cannot be accessed from cuda:{current_device()}")
            return host_view(tensor)

        return tree_map_only(Tensor, reach, args)

    def _interpret(self, grid: tuple[int, ...], *args: Any) -> None:
        with _INTERPRETING:
            _interpreter()(self.kernel, *args, grid=grid, warmup=False)


@cache
def _interpreter() -> Callable[..., None]:
    from trainboost_kit.testing.interpreter import corrected_interpreter

    run = _FOR_GOOD.enter_context(corrected_interpreter())
    # The interpreter has no libdevice, and TRL's own kernels use it.
    vars(libdevice).update({name: partial(_elementwise, getattr(np, name)) for name in ("expm1", "log1p", "tanh")})
    return run


def _elementwise(function: Callable[[Any], Any], x: Any) -> Any:
    return tl.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


def _compile(kernel: Any, key: Any, signature: Any, device: int, *rest: Any) -> Binary:
    binary = kernel.device_caches[device][0][key] = Binary(kernel, device)
    return binary


def install() -> None:
    driver = SimpleNamespace(
        get_current_device=lambda: State.library.pretend_exchange_device(-1),
        get_current_stream=lambda device: State.library.pretend_current_stream(device) if State.has_capture else 0,
        get_current_target=lambda: GPUTarget("cuda", State.machine.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    JITFunction._do_compile = _compile
