"""Runs a function's own code with one of its global names bound to something else."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any


class _Overlay(dict[str, Any]):
    """A live view of a module's globals, with some names overridden."""

    def __init__(self, module_globals: dict[str, Any], covered: dict[str, Any]) -> None:
        super().__init__(covered, __name__=module_globals["__name__"], __builtins__=module_globals["__builtins__"])
        self._module_globals = module_globals

    def __missing__(self, name: str) -> Any:
        return self._module_globals[name]


def globals_used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that the function under the decorators reads."""
    inner = inspect.unwrap(function)
    names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def global_used_by(function: Callable[..., Any], name: str) -> Any:
    return globals_used_by(function).get(name)


def rebind_all(function: Any, names: dict[str, Any], traceable: bool = False) -> FunctionType:
    """A copy of `function`, decorators included, in which these global `names` have these values.

    torch.compile needs a `traceable` copy, which doesn't see later changes to the module's globals.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if traceable and wrapped is not None and function.__globals__["__name__"].startswith("kernels."):
        # It only routes calls to hub kernels, through a global that can't be changed in a compiled checkpoint.
        return rebind_all(wrapped, names, traceable)
    namespace, closure = function.__globals__, function.__closure__
    if wrapped is None and traceable:
        namespace = _traceable_globals(function, names)
    elif wrapped is None:
        namespace = _Overlay(namespace, names)
    elif any(cell.cell_contents is wrapped for cell in closure or ()):
        inner = CellType(rebind_all(wrapped, names, traceable))
        closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in closure)
    else:
        raise TypeError(f"a decorator of {function.__qualname__} hides the function that it wraps")
    return _copy_function(function, namespace, closure)


def rebind_outermost(function: Any, name: str, value: Any) -> FunctionType:
    """A traceable copy, for a function that only borrows another's signature through `functools.wraps`."""
    clone = _copy_function(function, _traceable_globals(function, {name: value}), function.__closure__)
    update_wrapper(clone, function)
    vars(clone).update(vars(function))  # it wraps what the function wraps
    return clone


def _traceable_globals(function: Any, names: dict[str, Any]) -> dict[str, Any]:
    # Given the module's name, Dynamo would look the globals up there.
    return {key: each for key, each in function.__globals__.items() if key != "__name__"} | names


def _copy_function(function: Any, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    # Its own code object, because torch.compile keeps its work with the code and expects the same globals again.
    clone = FunctionType(function.__code__.replace(), namespace, function.__name__, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    clone.__module__ = function.__module__
    return clone
