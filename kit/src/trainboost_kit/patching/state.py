"""One cheap check that modules are as they were, so that what was decided about them still holds.

A state is a copy of each module's attributes, down through their dictionaries and lists, which `==` compares with the
originals in C. So it covers children, hooks, forwards, modes, adapters' switches and any other setting. It holds no
tensor: a parameter counts by its class, dtype, device, shape and `requires_grad`, and not by its identity or values.
Nor do a user's notes count, such as a step counter that the module's own code never names.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter, call, eq
from types import FunctionType
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from transformers import Cache
from transformers.utils import ModelOutput

from trainboost_kit.compat.hooks import GLOBAL_HOOKS, UNCALLED_TABLES
from trainboost_kit.patching.watchers import all_modules

T = TypeVar("T")

_STATES = "_trainboost_states"
_MOST_STATES = 8  # training and evaluation, with adapters and without, and room for other switches
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)  # never called, so only their contents matter
_WEIGHT_TABLES = ("_parameters", "_buffers")
_NOT_COPIED = UNCALLED_TABLES.union(_WEIGHT_TABLES)
_RESULTS = (Tensor, ModelOutput, Cache)  # that a module keeps from a call
_NOTES = (int, float, list, dict)
_FORWARD = attrgetter("forward")
_WEIGHT = attrgetter("__class__", "requires_grad", "dtype", "device", "shape")
_SUBCLASS_WEIGHT = attrgetter("__class__", "requires_grad")  # its other attributes may be slow, or raise


class _Any:
    """Equals any value of these types, and keeps none alive."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self._kinds = kinds

    def __eq__(self, other: object) -> bool:
        return isinstance(other, self._kinds)


class ModuleState:
    """Some modules and all that they contain, as they were when it was made."""

    def __init__(self, roots: tuple[nn.Module, ...]) -> None:
        self.roots, self.modules = roots, [each for root in roots for each in all_modules(root)]
        self._called = [each for each in self.modules if type(each) not in _CONTAINERS]
        self._types = list(map(type, self._called))
        self._classes = list(set(self._types))
        self._forwards = list(map(_FORWARD, self._classes))
        self._empty: list[Any] = []
        children = [each._modules for each in self.modules if type(each) in _CONTAINERS]
        others = [GLOBAL_HOOKS, *filter(None, children)]
        self._live = [*map(vars, self._called), *others]
        self._copies = [*map(self._copy_attributes, self._called), *map(self._copy, others)]
        tables = [(vars(each), name) for each in self._called for name in _WEIGHT_TABLES]
        tables += [(vars(each), "_parameters") for each in self.modules if type(each) is nn.ParameterDict]
        self._weight_tables = [(members, name) for members, name in tables if members[name]]
        self._empty += [each for each in (*children, *[members[name] for members, name in tables]) if not each]
        weights, alike = self.weights(), dict[Any, Any]()
        self._describers = [_WEIGHT if type(each) in (Tensor, nn.Parameter) else _SUBCLASS_WEIGHT for each in weights]
        self._descriptions = [alike.setdefault(each, each) for each in map(call, self._describers, weights)]
        self._derived: dict[Callable[..., Any], Any] = {}

    def is_current(self) -> bool:
        try:
            return (
                self._copies == self._live
                and not any(self._empty)
                and list(map(type, self._called)) == self._types
                and list(map(_FORWARD, self._classes)) == self._forwards
                and len(weights := self.weights()) == len(self._descriptions)
                and all(map(eq, map(call, self._describers, weights), self._descriptions))
            )
        except (RuntimeError, ValueError):  # a tensor or an array was compared
            return False

    def derive(self, function: Callable[..., T]) -> T:
        """`function(*roots)`, computed once for this state. The result must hold no weight, which may be swapped."""
        if function in self._derived:
            return self._derived[function]
        result = function(*self.roots)
        if self.is_current():  # another thread may have changed the modules meanwhile
            self._derived[function] = result
        return result

    def weights(self) -> list[Tensor]:
        """The parameters and buffers that the modules hold right now."""
        return [each for members, name in self._weight_tables for each in members[name].values() if each is not None]

    def _copy_attributes(self, module: nn.Module) -> dict[str, Any]:
        copy, named = vars(module).copy(), _names_in(cast(Any, type(module)))
        for name in copy.keys() - _NOT_COPIED:
            is_note = name not in named and type(copy[name]) in _NOTES and not name.startswith("_")
            copy[name] = _Any(_NOTES) if is_note else self._copy(copy[name])
        return copy

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind not in (dict, OrderedDict, list, tuple, set):
            return _Any(_RESULTS) if isinstance(value, _RESULTS) else value
        if not value:  # most are, and `any` checks those faster than `==`
            self._empty.append(value)
            return value
        if isinstance(value, dict):
            return kind((key, self._copy(each)) for key, each in value.copy().items())
        return kind(map(self._copy, value))


@lru_cache(256)
def _names_in(kind: Any) -> set[Any]:
    """Those of a class's members, and all that its methods mention."""
    members = [each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, FunctionType)]
    codes = [getattr(inspect.unwrap(each), "__code__", each.__code__) for each in members]
    return {*dir(kind), *(name for code in codes for name in (*code.co_names, *code.co_consts))}


class RecentStates:
    """Gives the same `ModuleState` whenever modules return to a recent one. A copy or a pickle starts with none."""

    def __init__(self) -> None:
        self._states: tuple[ModuleState, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentStates, ()

    def current(self, *roots: nn.Module) -> ModuleState:
        states = self._states  # never changed in place, so threads need no lock
        for state in states:
            if state.roots == roots and state.is_current():
                if state is not states[0]:
                    self._states = (state, *[each for each in states if each is not state])
                return state
        state = ModuleState(roots)
        # A state with other modules would keep their weights alive.
        self._states = (state, *[each for each in states if each.modules == state.modules][: _MOST_STATES - 1])
        return state


def current_state(model: nn.Module) -> ModuleState:
    """The state of a whole model. Everyone who asks gets the same object, and so shares what is derived from it."""
    states = vars(model).get(_STATES) or vars(model).setdefault(_STATES, RecentStates())
    return states.current(model)
