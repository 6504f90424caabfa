"""Chooses between a kernel's Triton, native and reference implementations."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pkgutil import resolve_name
from time import perf_counter
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from trainboost.errors import ConfigurationError, TrainboostError
from trainboost_kit.compat.torch import tree_leaves
from trainboost_kit.kernels.first_use import STATE, CheckedLaunches, CheckFailed, Rows, check_first_use
from trainboost_kit.kernels.native import NativeLibrary

BACKEND_VARIABLE = "TRAINBOOST_BACKEND"
BACKENDS = ("triton", "native", "reference")

P = ParamSpec("P")
R = TypeVar("R")

_TRITON_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_SEQUENCES, _SETTINGS, _BY_VALUE = (tuple, list), (int, str, torch.dtype), {float, type(None)}
_CHOICES: dict[tuple[Any, ...], tuple[str, Callable[..., Any]]] = {}
_NEVER = "", -math.inf
_FAILED: set[object] = set()
_LAST_BACKENDS: dict[object, tuple[str, float]] = {}
"""For each kernel, the back end of its last call, and when that was."""


def forced_backend() -> str | None:
    name = os.environ.get(BACKEND_VARIABLE) or None
    if name is not None and name not in BACKENDS:
        raise ConfigurationError(
            f"{BACKEND_VARIABLE} is '{name}'. Set it to one of {', '.join(BACKENDS)}, or unset it."
        )
    return name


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
    before = dict(_LAST_BACKENDS)
    try:
        with use_backend("reference"):
            yield
    finally:
        _LAST_BACKENDS.clear()
        _LAST_BACKENDS.update(before)


@contextmanager
def forgetting_choices() -> Iterator[None]:
    """For tests that change what the machine seems to have: every kernel chooses afresh, inside and afterwards."""
    _CHOICES.clear()
    try:
        yield
    finally:
        _CHOICES.clear()


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton()


def has_triton_tensor_cores(device: torch.device) -> bool:
    """Triton uses no tensor cores on NVIDIA GPUs before Ampere, such as the T4. cuBLAS does."""
    return device.type != "cuda" or torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8


def runs_native(library: NativeLibrary, device: torch.device, dtypes: set[torch.dtype]) -> bool:
    forced = forced_backend()
    if forced not in (None, "native") or device.type != "cpu" or not dtypes or not dtypes <= library.dtypes:
        return False
    if library.problem is not None:
        if forced:
            raise ConfigurationError(f"{BACKEND_VARIABLE}=native, but the library is {library.problem}.")
        library.give_notice()
    return library.problem is None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def describe_backends(library: NativeLibrary | None = None, has_triton: bool = True) -> dict[str, str]:
    """Whether each back end can run here, for `AccelerationPlugin.backends`."""
    triton = "ready" if torch.cuda.is_available() else "installed, but there is no GPU"
    states = {"triton": triton if _has_triton() else "not installed"} if has_triton else {}
    if library is not None:
        states["native"] = library.problem or "ready"
    return {**states, "reference": "ready"}


class Kernel(Generic[P, R]):
    """One computation on tensors: its PyTorch reference, and faster twins with the same signature.

    `triton` is a "module:function" name, imported on first use. `native` serves its library's dtypes on a CPU.
    Arguments may be tuples, and the first tensor decides the device. A kernel returns every tensor that it writes.
    Only its last launch may change an argument: any launch may fail its check, and the reference then starts over.
    `rows` maps argument positions to the dimension that counts tokens; the first-use check shortens those.
    Where that would break an index, it is a function that shortens all the arguments.
    A kernel that `multiplies` matrices leaves them to its reference where Triton has no tensor cores.
    Where random values would overflow, `prepare_check_inputs` takes the check's arguments, and changes them in place.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        *,
        rows: Rows,
        triton: str | None = None,
        native: tuple[NativeLibrary, Callable[P, R]] | None = None,
        multiplies: bool = False,
        prepare_check_inputs: Callable[..., object] | None = None,
    ) -> None:
        self.reference = reference
        self._multiplies, self._prepare_check_inputs = multiplies, prepare_check_inputs
        self._rows = rows
        self._triton = triton
        self._native = native

    @property
    def last_backend(self) -> str:
        return _LAST_BACKENDS.get(self, _NEVER)[0]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0][0] if isinstance(args[0], tuple) else args[0]
        if first.numel() == 0:  # nothing to launch, and a first-use check would prove nothing
            return self.reference(*args, **kwargs)
        device = first.device
        coarse = (self, forced_backend(), device, first.dtype)
        choice = _CHOICES.get(coarse)
        if choice is None:
            variant = (*coarse, *self.variant(args))
            if variant not in _CHOICES:
                _CHOICES[variant] = self._choose(device, args)
            choice = _CHOICES[variant]
            if first.is_cuda and self not in _FAILED and _checks_its_binaries(choice[1]):
                _CHOICES[coarse] = choice  # later calls needn't look at every argument
        backend, implementation = choice
        _LAST_BACKENDS[self] = backend, perf_counter()
        if backend != "triton" or not first.is_cuda:
            return implementation(*args, **kwargs)
        outer, STATE.check = STATE.check, partial(self._check, implementation, args)
        try:
            if device.index == torch.cuda.current_device():
                return implementation(*args, **kwargs)
            with torch.cuda.device(device):  # Triton launches on the current device, wherever its tensors are
                return implementation(*args, **kwargs)
        except CheckFailed as failure:
            _CHOICES.pop(coarse, None)
            _CHOICES[*coarse, *self.variant(args)] = self._fall_back(failure)
        finally:
            STATE.check = outer
        return self(*args, **kwargs)

    def variant(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """What, about the arguments, may select another back end or other compiled code."""
        return tuple(map(_variant, args))

    def _choose(self, device: torch.device, args: tuple[Any, ...]) -> tuple[str, Callable[P, R]]:
        forced = forced_backend()
        dtypes = {arg.dtype for arg in tree_leaves(args) if isinstance(arg, Tensor) and arg.is_floating_point()}
        if forced == "triton" and not runs_triton(device):
            raise ConfigurationError(f"{BACKEND_VARIABLE}=triton needs Triton and tensors on a GPU. Unset it.")
        if self._multiplies and runs_triton(device) and not has_triton_tensor_cores(device):
            return "cublas", self.reference
        if forced in (None, "triton") and self._triton and runs_triton(device) and dtypes <= _TRITON_DTYPES:
            try:
                launcher = resolve_name(self._triton)
                self._check(launcher, args)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:
                return self._fall_back(failure)
            return "triton", launcher
        dtypes.update(arg for arg in args if isinstance(arg, torch.dtype))
        if self._native and runs_native(self._native[0], device, dtypes):
            return "native", self._native[1]
        return "reference", self.reference

    def _check(self, launcher: Callable[P, R], args: tuple[Any, ...], *binary: Hashable) -> None:
        def run(function: Callable[..., Any], *sampled: Any) -> Any:
            if self._prepare_check_inputs is not None:
                self._prepare_check_inputs(*sampled)
            return function(*sampled)

        try:
            check_first_use(partial(run, launcher), partial(run, self.reference), args, self._rows, *binary)
        except torch.OutOfMemoryError:  # no fault of the kernel's, and the reference needs more
            raise
        except Exception as error:
            raise CheckFailed(error) from error

    def _fall_back(self, failure: Exception) -> tuple[str, Callable[P, R]]:
        _FAILED.add(self)
        problem = f"The Triton kernel {self._triton} failed its first-use check ({failure})."
        if forced_backend():
            raise TrainboostError(f"{problem} Unset {BACKEND_VARIABLE} to fall back.") from failure
        warnings.warn(f"{problem} Its PyTorch reference runs instead.", stacklevel=2)
        return "reference", self.reference


def last_backends(kernels: Iterable[Kernel[..., Any]], since: float = -math.inf) -> str:
    """For `PatchRecord.backend`. It leaves out the kernels that haven't run `since` that `time.perf_counter()`."""
    calls = (_LAST_BACKENDS.get(kernel, _NEVER) for kernel in kernels)
    return ", ".join(sorted({backend for backend, when in calls if when > since}))


def _checks_its_binaries(launcher: Callable[..., Any]) -> bool:
    """Whether its module declares its kernels with `launching.jit`, which has each new binary checked."""
    return any(isinstance(each, CheckedLaunches) for each in getattr(launcher, "__globals__", {}).values())


def _variant(arg: Any) -> object:
    """What, about one argument, may select other compiled code."""
    if isinstance(arg, Tensor):
        return (arg.dtype, arg.shape[-1], arg.stride()[-1] == 1) if arg.ndim > 1 else arg.dtype
    if isinstance(arg, _SEQUENCES):
        return tuple([each if type(each) in _BY_VALUE else _variant(each) for each in arg])
    return arg if isinstance(arg, _SETTINGS) else type(arg)


off_the_record = unrecorded_references  # its name in 0.1
