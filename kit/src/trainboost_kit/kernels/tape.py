"""Records the calls that an op's Python makes, so that the next layers only allocate and launch.

A model's layers call an op with tensors of the same layouts, so its launchers make the same choices each time. A tape
is the resulting calls as a straight-line function, with the tiles, grids and checked binaries among its constants:

    def replay(c, t0, t1):
        t2 = c[0](t0, c[1], c[2], dtype=c[3])            # Tensor.new_empty
        t3 = c[4](c[5])                                  # the current stream
        t4 = c[6](c[7], c[8], c[9], t3, ..., t2, t0, t1) # a binary's launch
        return t2

Unlike a CUDA graph, it freezes no address and holds no memory. Code gets no tape, and runs as it is written, if it
reads more of a tensor than its layout, uses a tensor that it wasn't given, or runs neither Triton nor C++ for a kernel.
"""

import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache, reduce
from itertools import count
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainboost_kit.kernels import backends, cpu
from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.first_use import STATE
from trainboost_kit.kernels.structures import CONSTANTS
from trainboost_kit.kernels.tensors import dot_precision, without_autocast_on

_MOST_LAYOUTS, _MOST_SETTINGS = 1024, 8

_LAYOUT_ATTRIBUTES = ("shape", "ndim", "dtype", "itemsize", "nbytes", "device", "is_cuda", "is_cpu", "is_meta")
LAYOUT_METHODS = ("size", "stride", "dim", "numel", "__len__", "is_contiguous", "is_floating_point", "get_device")
_LAYOUT_READERS = {
    *[getattr(Tensor, name).__get__ for name in _LAYOUT_ATTRIBUTES],
    *[getattr(Tensor, name) for name in LAYOUT_METHODS],
}
_OFTEN_IDENTITIES = {Tensor.contiguous, Tensor.flatten}  # the layout decides whether they return their argument
_ALLOCATORS = {Tensor.new_empty, Tensor.new_empty_strided, torch.empty_like}
_IMMUTABLE = (*CONSTANTS, torch.device, type)
_shape_and_dtype = attrgetter("shape", "dtype")


@dataclass(slots=True)
class _Tape:
    settings: object
    calls: int = 0
    replay: Callable[..., Any] | None = None
    constants: Sequence[Any] = ()
    kernels: frozenset[Any] = frozenset()
    backend: str = ""
    ignores_autocast: bool = False


def run_taped(
    kind: str, function: Callable[..., Any], args: tuple[Any, ...], tensors: Sequence[Tensor], settings: object
) -> Any:
    """`function(*args)`, without autocast on this kind of device.

    Only the layouts of its plain `tensors`, and `settings`, which are compared by `==`, may decide what it does.
    """
    tape = _find_tape(function, tensors, settings) if STATE.recorder is None else None
    if tape is not None and tape.replay is not None:
        backends.note_calls(tape.kernels, tape.backend)
        if tape.ignores_autocast:
            return tape.replay(tape.constants, *tensors)
        return without_autocast_on(kind, tape.replay, (tape.constants, *tensors))
    # The first call makes the first-use checks, and layouts that come only once aren't worth a tape.
    if tape is None or tape.calls != 2:
        return without_autocast_on(kind, function, args)
    STATE.recorder = recorder = Recorder(tensors)
    try:
        with recorder:
            result = without_autocast_on(kind, function, args)
    finally:
        STATE.recorder = None
    recorder.finish(result, tape)
    return result


def forget_tapes() -> None:
    """For code that replaces a launcher or one of its constants, as a test may."""
    _tapes_for.cache_clear()


def _find_tape(function: Callable[..., Any], tensors: Sequence[Tensor], settings: object) -> _Tape | None:
    device = tensors[0].device
    if not tensors[0].is_cuda:
        products = cpu.read_variables()
    # Triton launches on the current device, and has other binaries for addresses that don't divide by 16.
    elif backends.is_current_gpu(device.index) and reduce(or_, map(Tensor.data_ptr, tensors)) % 16 == 0:
        products = dot_precision()
    else:
        return None
    layouts = *map(_shape_and_dtype, tensors), *map(Tensor.stride, tensors)
    tapes = _tapes_for(function, describe(device), backends.selection(), products, layouts)
    for tape in tapes:
        if tape.settings == settings:
            break
    else:
        if not _is_immutable(settings):
            return None
        tapes[:] = (tape := _Tape(settings)), *tapes[: _MOST_SETTINGS - 1]
    tape.calls += 1
    return tape


@lru_cache(maxsize=_MOST_LAYOUTS)
def _tapes_for(*layouts: Hashable) -> list[_Tape]:
    return []


def _is_immutable(setting: Any) -> bool:
    """Any other object could change while it compares equal, and a tape would keep it alive."""
    if isinstance(setting, (tuple, list)):  # a template, which nothing changes
        return all(map(_is_immutable, setting))
    return isinstance(setting, _IMMUTABLE) or getattr(setting, "is_static", None) is True


class _Variable(str):
    """The name of a value in a tape."""


class Recorder(TorchFunctionMode):
    """It sees torch's calls by itself. Kernels and their launches report to it, through `STATE.recorder`.

    Its source has a `$` for each constant, in order.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._backends: dict[Any, str] = {}
        self._lines: list[str] = []
        self._constants: list[Any] = []
        self._variables: dict[int, tuple[_Variable, weakref.ref[Tensor]]] = {}  # weak, so that no memory is held longer
        self._last_uses: dict[_Variable, int] = {}
        self._only_allocates = True
        self._parameters = list(map(self._define, inputs))
        self.is_complete = len(self._variables) == len(inputs)  # a tensor that is passed twice may be two next time

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func in _LAYOUT_READERS:
            return result
        if not isinstance(result, Tensor):
            self.is_complete = False
        elif func not in _OFTEN_IDENTITIES or result is not args[0]:
            self.add(func, args, kwargs, result)
            self._only_allocates &= func in _ALLOCATORS
        return result

    def add(self, function: Any, args: Sequence[Any], kwargs: Any = None, result: Tensor | None = None) -> _Variable:
        """Appends a call, and returns the name of its result, which may be an argument of later ones."""
        self._constants.append(function)
        arguments = self._source(args)
        for name, value in kwargs.items() if kwargs else ():
            arguments += f"{name}={self._source((value,))}"
        variable = self._define(result)
        self._lines.append(f"{variable} = $({arguments})")
        return variable

    def note_kernel(self, kernel: Any, backend: backends.Backend) -> None:
        self._backends[kernel] = backend.name
        self.is_complete &= backend.can_be_taped

    def finish(self, result: Any, tape: _Tape) -> None:
        last = f"return {self._source((result,)).removesuffix(',')}"
        if not self.is_complete:
            return
        for variable, index in self._last_uses.items():
            if index < len(self._lines):
                self._lines[index] += f"; del {variable}"
        tape.constants, tape.kernels = self._constants, frozenset(self._backends)
        tape.backend = next(iter(self._backends.values()), "")
        tape.ignores_autocast = self._only_allocates
        tape.replay = _compile("\n    ".join([f"def replay(c, {', '.join(self._parameters)}):", *self._lines, last]))

    def _define(self, tensor: Tensor | None) -> _Variable:
        variable = _Variable(f"t{len(self._last_uses)}")
        self._last_uses[variable] = len(self._lines)
        if tensor is not None:
            self._variables[id(tensor)] = variable, weakref.ref(tensor)
        return variable

    def _source(self, values: Iterable[Any]) -> str:
        """Each value, with a comma after it. Every new length pays for this loop, so the commonest cases come first."""
        source = ""
        for value in values:
            kind = type(value)
            if kind in CONSTANTS or (kind is tuple and CONSTANTS.issuperset(map(type, value))):
                self._constants.append(value)
                source += "$,"
            elif isinstance(value, Tensor):
                variable, reference = self._variables.get(id(value)) or (_Variable(), None)
                self.is_complete &= reference is not None and reference() is value
                self._last_uses[variable] = len(self._lines)
                source += f"{variable},"
            elif kind is _Variable:
                self._last_uses[value] = len(self._lines)
                source += f"{value},"
            elif kind is tuple:
                source += f"({self._source(value)}),"
            elif kind is list:
                source += f"[{self._source(value)}],"
            elif isinstance(value, (tuple, list)) and kind is not torch.Size:
                self.is_complete &= hasattr(kind, "_make")  # only a NamedTuple is sure to take its parts one by one
                self._constants.append(kind)
                source += f"$({self._source(value)}),"
            else:
                self.is_complete &= not (isinstance(value, dict) or is_dataclass(kind))  # it may hold tensors
                self._constants.append(value)
                source += "$,"
        return source


@lru_cache(maxsize=256)
def _compile(source: str) -> Callable[..., Any]:
    """Sizes are constants, so batches of all lengths share one source."""
    places, namespace = count(), dict[str, Any]()
    exec(compile(re.sub(r"\$", lambda _: f"c[{next(places)}]", source), "<tape>", "exec"), namespace)
    return namespace["replay"]
