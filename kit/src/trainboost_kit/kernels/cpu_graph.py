"""A CUDA graph's counterpart on a CPU: it records one run of a function, and replays only the calls that compute.

Every tensor keeps its address. So views and allocations are left out, a C function gets arguments that are converted
already, and one of torch's functions writes into the tensor that it gave at first. The Python between them doesn't
run, and all that differs between replays must come in through tensors that are changed in place.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.kernels.backends import Backend
from trainboost_kit.kernels.first_use import STATE
from trainboost_kit.kernels.tape import LAYOUT_METHODS
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, without_autocast_on
from trainboost_kit.kernels.upcast import Upcast

MOST_BYTES = 64 << 20
"""That a graph holds. A function that allocates more has so much work that its Python hardly counts."""

_READERS = {*LAYOUT_METHODS, "__get__", "element_size", "storage_offset", "is_inference"}
_ALLOCATORS = {"new_empty", "new_empty_strided", "empty", "empty_like"}
_VIEWS = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "t", "transpose"}
_VIEWS |= {"permute", "__getitem__", "chunk", "split", "detach", "contiguous", "to", "float", "type_as", "dropout"}
_VIEWS |= {"t_", "transpose_", "squeeze_", "unsqueeze_"}
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {Tensor.add: torch.add, Tensor.mul: torch.mul}
_TRANSPARENT = {*PLAIN_TENSORS, Upcast}


def can_record(tensors: Iterable[Tensor]) -> bool:
    """Another subclass of tensor may do more than compute, such as read a file."""
    return all(type(each) in _TRANSPARENT and each.is_cpu for each in tensors)


class ReplayError(Exception):
    """The values call for another branch, or another shape or place of a result. The replay has stopped midway."""


class CpuGraph(TorchFunctionMode):
    """Runs `function`, without gradients. It sees torch's calls by itself, and `NativeLibrary` reports to it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.problem: str | None = None
        """Why it can't be replayed, if it can't."""
        self._calls: list[Callable[[], object]] = []
        self._memory: dict[int, torch.UntypedStorage] = {}
        self._bytes, self._has_autocast, random_state = 0, torch.is_autocast_enabled("cpu"), torch.get_rng_state()
        STATE.recorder = self
        try:
            with self:
                self.output = function()
                """Each replay overwrites its tensors."""
        finally:
            STATE.recorder = None
        if not torch.equal(random_state, torch.get_rng_state()):
            self._give_up("it draws random numbers")

    def replay(self) -> None:
        for call in self._calls:
            call()

    def add(self, call: Any, args: Sequence[Any]) -> None:
        """For a call of `NativeLibrary.call`."""
        if self.problem is None:
            self._calls.append(call.__self__.bind(*args))

    def note_kernel(self, kernel: Any, backend: Backend) -> None:
        if backend.function is not None and not backend.can_be_taped:
            self._give_up(f"the back end {backend.name} may call other libraries")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _READERS:
            return func(*args, **kwargs)
        if name == "data_ptr" and type(args[0]) in PLAIN_TENSORS:  # for a C function, so the memory must last
            self._hold(args[0])
            return func(*args)
        STATE.recorder = None  # a call is replayed whole, with any C that it reaches
        try:
            result = func(*args, **kwargs)
            if self.problem is None:
                self._record(func, args, kwargs, result)
        finally:
            STATE.recorder = self
        return result

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, inputs = func.__name__, _tensors_in((*args, *kwargs.values()))
        if not can_record(inputs):
            return self._give_up("it uses a subclass of tensor, or another device")
        sources = [self._hold(each) for each in inputs if type(each) is not Upcast]
        outputs = _tensors_in([result])
        if not (outputs or inputs):
            return None
        if not (outputs or name in ("__setitem__", "__bool__")) or not PLAIN_TENSORS.issuperset(map(type, outputs)):
            return self._give_up(f"it calls {name}, which may read a tensor's values")
        are_new = [self._hold(each) not in sources for each in outputs]
        self._bytes += sum(each.nbytes for each, is_new in zip(outputs, are_new, strict=True) if is_new)
        if self._bytes > MOST_BYTES:
            return self._give_up("it allocates too much")
        is_idle = name in _ALLOCATORS or (name in _VIEWS and not any(are_new))
        if is_idle and all(each.is_floating_point() for each in inputs[1:]):  # an integer may be an index or a size
            return None
        # These aliases keep the present layouts, which a later call such as `t_` would change.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs, outputs))
        if name == "__bool__":
            return self._calls.append(partial(_guard, args[0], result))
        if func in _WITH_OUT:
            return self._calls.append(partial(_WITH_OUT[func], *args, **kwargs, out=outputs[0]))
        call: Callable[[], object] = partial(_repeat, partial(func, *args, **kwargs), outputs, are_new)
        if torch.is_autocast_enabled("cpu") != self._has_autocast:
            if not self._has_autocast:
                return self._give_up("it switches autocast on")
            call = partial(without_autocast_on, "cpu", call, ())
        return self._calls.append(call)

    def _hold(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        self._memory[address := storage.data_ptr()] = storage
        return address

    def _give_up(self, problem: str) -> None:
        self.problem, self._calls, self._memory = self.problem or problem, [], {}


def _repeat(call: Callable[[], Any], outputs: list[Tensor], are_new: list[bool]) -> None:
    """Copies new results to where the recorded ones lie. A view must lie there already."""
    for found, output, is_new in zip(_tensors_in([call()]), outputs, are_new, strict=True):
        if found.shape != output.shape or not (is_new or found.data_ptr() == output.data_ptr()):
            raise ReplayError
        if is_new:
            output.copy_(found)


def _guard(condition: Tensor, expected: bool) -> None:
    if bool(condition) != expected:
        raise ReplayError


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors_in(value)
        elif isinstance(value, slice):
            found += _tensors_in((value.start, value.stop))
    return found
