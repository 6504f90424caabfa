"""A kernel is a PyTorch reference, and the faster back ends that are registered against it."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pkgutil import resolve_name
from time import perf_counter
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from trainboost.errors import ConfigurationError
from trainboost_kit.compat.environment import variable_reader
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.kernels import chooser
from trainboost_kit.kernels.chooser import BACKEND_VARIABLE, forced_backend
from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.first_use import STATE, CheckFailed, Rows, check_first_use
from trainboost_kit.kernels.native import NativeLibrary

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]
Supports = Callable[[torch.device, set[torch.dtype]], bool]

_TRITON_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_SEQUENCES, _SETTINGS, _BY_VALUE = (tuple, list), (int, str, torch.dtype), {float, type(None)}
_NEVER = -math.inf, ""
_read_forced = variable_reader(BACKEND_VARIABLE)
_LAST_CALLS: dict[frozenset[Any], tuple[float, str]] = {}
"""For a kernel, or for those on a tape: when they last ran, and on which back end."""
_REGISTERED: list["Backend"] = []


def runs_triton(device: torch.device) -> bool:
    return describe(device).is_gpu and _has_triton()


def runs_native(library: NativeLibrary, device: torch.device, dtypes: set[torch.dtype]) -> bool:
    if not (chooser.is_allowed("native") and describe(device).is_cpu and dtypes and dtypes <= library.dtypes):
        return False
    if library.problem is not None:
        if forced_backend():
            raise ConfigurationError(f"{BACKEND_VARIABLE}=native, but the library is {library.problem}.")
        library.warn_once()
    return library.problem is None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def is_current_gpu(index: int) -> bool:
    return _has_one_gpu() or index == torch.cuda.current_device()


@cache
def _has_one_gpu() -> bool:
    return torch.cuda.device_count() == 1


def describe_backends(library: NativeLibrary | None = None, has_triton: bool = True) -> dict[str, str]:
    """Whether each back end can run here, for `AccelerationPlugin.backends`."""
    triton = "ready" if torch.cuda.is_available() else "installed, but there is no GPU"
    states = {"triton": triton if _has_triton() else "not installed"} if has_triton else {}
    if library is not None:
        states["native"] = library.problem or "ready"
    return {**states, "reference": "ready"}


class Backend:
    """One implementation of a kernel, with the signature of its reference.

    `supports` takes a call's device and the set of its floating-point dtypes.
    `function` may be a "module:function" name, which is imported on first use. Without one, the reference runs.
    """

    needs_check = True
    """Whether it is compared with the reference before its first call on each variant of the arguments."""
    checks_each_binary = False
    """Whether it notices new variants by itself, so that a call needn't look at every argument."""

    def __init__(self, name: str, supports: Supports, function: Function | str | None = None) -> None:
        self.name, self.supports, self.function = name, supports, function

    def __str__(self) -> str:
        return f"The back end '{self.name}' ({self.function})"

    @property
    def can_be_taped(self) -> bool:
        """Whether it does nothing but call torch and launch through this package."""
        return self.checks_each_binary or isinstance(self, Native)

    def bind(self, kernel: "Kernel[..., Any]", device: torch.device) -> Function:
        """The function that serves the kernel's calls on this device."""
        return resolve_name(self.function) if isinstance(self.function, str) else self.function or kernel.reference


class Native(Backend):
    """A launcher of C++ functions, for the library's dtypes on a CPU."""

    needs_check = False  # nothing is compiled at run time

    def __init__(self, library: NativeLibrary, launcher: Function) -> None:
        super().__init__("native", partial(runs_native, library), launcher)


class Triton(Backend):
    """A launcher of Triton kernels. If any of them isn't declared with `launching.jit`, unset `checks_each_binary`."""

    checks_each_binary = True

    def __init__(self, launcher: Function | str) -> None:
        super().__init__("triton", lambda device, dtypes: runs_triton(device) and dtypes <= _TRITON_DTYPES, launcher)

    def bind(self, kernel: "Kernel[..., Any]", device: torch.device) -> Function:
        launcher, index = super().bind(kernel, device), device.index

        def launch(*args: Any) -> Any:
            if is_current_gpu(index):
                return launcher(*args)
            with torch.cuda.device(index):  # Triton launches on the current device, wherever its tensors are
                return launcher(*args)

        return launcher if _has_one_gpu() else launch


CUBLAS = Backend("cublas", lambda device, dtypes: runs_triton(device) and describe(device).is_before_ampere)
"""Goes before the `Triton` of a kernel that multiplies matrices: without tensor cores, the reference is faster."""
_REFERENCE = Backend("reference", lambda device, dtypes: True)


class Kernel(Generic[P, R]):
    """One computation on tensors. A call runs the first back end that supports it and passes its first-use check.

    Arguments are positional and may be tuples, and the first tensor decides the device. A kernel returns every tensor
    that it writes. Only its last launch may change an argument, since a failed check starts the call over.
    `rows` maps argument positions to the dimension that counts tokens; the first-use check shortens those.
    Where that would break an index, it is a function that gives the check's arguments, or a list of several such.
    Where random values would overflow, `prepare_check_inputs` takes the check's arguments, and changes them in place.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        *backends: Backend,
        rows: Rows,
        prepare_check_inputs: Callable[..., object] | None = None,
    ) -> None:
        self.reference, self.backends = reference, list(backends)
        self._rows, self._prepare_check_inputs = rows, prepare_check_inputs
        self._choices: dict[Hashable, tuple[Backend, Callable[..., R]]] = {}
        self._alone, self._has_failed = frozenset([self]), False

    def register(self, backend: Backend) -> None:
        """Add a back end, which is preferred to those before it."""
        self.backends.insert(0, backend)
        self._choices.clear()
        _REGISTERED.append(backend)

    @property
    def last_backend(self) -> str:
        return _last_call(self)[1]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0][0] if isinstance(args[0], tuple) else args[0]
        if first.numel() == 0:  # nothing to launch, and a first-use check would prove nothing
            return self.reference(*args, **kwargs)
        coarse = _read_forced() or None, describe(first.device), first.dtype
        backend, function = self._choices.get(coarse) or self._look_up(coarse, first.device, args)
        _LAST_CALLS[self._alone] = perf_counter(), backend.name
        if STATE.recorder is not None:
            STATE.recorder.note_kernel(self, backend)
        outer, STATE.call = STATE.call, (self, function, args)
        try:
            return function(*args, **kwargs)
        except CheckFailed as failure:  # of a binary that these arguments were the first to need
            self._choices.pop(coarse, None)
            chooser.report_failure(backend, failure)
        finally:
            STATE.call = outer
        others = self.backends[self.backends.index(backend) + 1 :]
        self._choices[coarse, self.variant(args)] = self._choose(others, first.device, args)
        return self(*args, **kwargs)

    def _look_up(self, coarse: Hashable, device: torch.device, args: tuple[Any, ...]) -> tuple[Backend, Function]:
        key = coarse, self.variant(args)
        if (choice := self._choices.get(key)) is None:
            choice = self._choices[key] = self._choose(self.backends, device, args)
        if choice[0].checks_each_binary and not self._has_failed:
            self._choices[coarse] = choice
        return choice

    def variant(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The properties of the arguments that may select another back end or other compiled code."""
        return tuple(map(_variant, args))

    def check(self, function: Function, args: tuple[Any, ...], *binary: Hashable) -> None:
        """Raise `CheckFailed` unless `function` agrees with the reference on random arguments like these."""

        def run(implementation: Function, *sampled: Any) -> Any:
            if self._prepare_check_inputs is not None:
                self._prepare_check_inputs(*sampled)
            return implementation(*sampled)

        try:
            check_first_use(partial(run, function), partial(run, self.reference), args, self._rows, *binary)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._has_failed = True
            raise CheckFailed(error) from error

    def _choose(self, backends: list[Backend], device: torch.device, args: tuple[Any, ...]) -> tuple[Backend, Function]:
        if forced_backend() == "triton" and not runs_triton(device):
            raise ConfigurationError(f"{BACKEND_VARIABLE}=triton needs Triton and tensors on a GPU. Unset it.")
        leaves = tree_leaves(args)
        dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}
        dtypes.update(leaf for leaf in leaves if isinstance(leaf, torch.dtype))

        def is_sound(backend: Backend) -> bool:
            if backend.function is None or not backend.needs_check:
                return True
            return chooser.passes(backend, lambda: self.check(backend.bind(self, device), args))

        backend = next(filter(is_sound, chooser.supporting(backends, device, dtypes)), _REFERENCE)
        return backend, backend.bind(self, device)


def selection() -> Hashable:
    """It changes whenever a kernel might choose another back end for the same arguments."""
    return _read_forced() or None, len(_REGISTERED)


def note_calls(kernels: frozenset[Kernel[..., Any]], backend: str) -> None:
    """For kernels whose launches were made without calling them."""
    _LAST_CALLS[kernels] = perf_counter(), backend


def _last_call(kernel: Kernel[..., Any]) -> tuple[float, str]:
    return max([call for kernels, call in _LAST_CALLS.copy().items() if kernel in kernels], default=_NEVER)


def last_backends(kernels: Iterable[Kernel[..., Any]], since: float = -math.inf) -> str:
    """For `PatchRecord.backend`. It leaves out kernels that last ran before `since`, a `time.perf_counter()`."""
    return ", ".join(sorted({backend for when, backend in map(_last_call, kernels) if when > since}))


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end for a while, in every thread: backward may run in another."""
    before = os.environ.get(BACKEND_VARIABLE, "")
    os.environ[BACKEND_VARIABLE] = name
    try:
        yield
    finally:
        os.environ[BACKEND_VARIABLE] = before


@contextmanager
def unrecorded_references() -> Iterator[None]:
    """Run the reference back end, without changing which back ends the report shows."""
    before = dict(_LAST_CALLS)
    try:
        with use_backend("reference"):
            yield
    finally:
        _LAST_CALLS.clear()
        _LAST_CALLS.update(before)


def _variant(arg: Any) -> object:
    if isinstance(arg, Tensor):
        return (arg.dtype, arg.shape[-1], arg.stride()[-1] == 1) if arg.ndim > 1 else arg.dtype
    if isinstance(arg, _SEQUENCES):
        return type(arg), *[each if type(each) in _BY_VALUE else _variant(each) for each in arg]
    return arg if isinstance(arg, _SETTINGS) else type(arg)
