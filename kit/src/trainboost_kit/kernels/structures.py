"""Splits nested arguments into their tensors and a template of the rest, and puts them together again.

A structure is a tuple, list, NamedTuple or dataclass. Its template is the list `[its class, *its parts' templates]`.
The template of a tensor is the class `Tensor`, and anything else is its own template.
This runs on every call of an op, and torch's pytree takes several times as long.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pkgutil import resolve_name
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.vmap import is_in_vmap, loop_over_batch
from trainboost_kit.kernels.tensors import PLAIN_TENSORS

Template = list[Any]

CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype})
_SEQUENCES = (tuple, list)


def flatten(kind: type, values: Iterable[Any], tensors: list[Tensor]) -> Template:
    """The template of a `kind` that holds `values`. Their tensors are appended to `tensors`."""
    template: Template = [kind]
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:  # the common cases come first, with the quickest tests
            tensors.append(value)
            template.append(Tensor)
        elif kind in CONSTANTS:
            template.append(value)
        elif isinstance(value, _SEQUENCES):
            template.append(flatten(kind, value, tensors))
        elif isinstance(value, Tensor):
            tensors.append(value)
            template.append(Tensor)
        elif hasattr(kind, "__dataclass_fields__"):
            template.append(flatten(kind, [getattr(value, name) for name in value.__match_args__], tensors))
        else:
            template.append(value)
    return template


def unflatten(template: Template, tensors: Iterator[Any]) -> Any:
    kind, values = template[0], []
    for part in template[1:]:
        values.append(next(tensors) if part is Tensor else unflatten(part, tensors) if type(part) is list else part)
    if kind is tuple or not hasattr(kind, "__match_args__"):
        return kind(values)
    return tuple.__new__(kind, values) if issubclass(kind, tuple) else kind(*values)


def match(template: Template, given: Any, found: list[Any], names: tuple[str, ...] = ()) -> None:
    """For each of the template's tensors, append what `given` has in its place, or None if it has nothing there.

    A dictionary in `given` picks a structure's fields by name. `names` are those of a plain tuple's parts.
    """
    if type(given) is dict:
        names, by_name, given = names or template[0].__match_args__, given, [None] * (len(template) - 1)
        for name in by_name:
            if name not in names:
                raise TypeError(f"'{name}' is not among the names {names}.")
            given[names.index(name)] = by_name[name]
    for index, part in enumerate(template, -1):
        if part is Tensor:
            found.append(given[index] if given else None)
        elif type(part) is list:
            match(part, given[index] if given else None, found)


def call_for_each_sample(name: str, function: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """`function(*args, **named)` under `torch.vmap`, as a loop. A kernel can't read the tensors of a transform."""
    if not is_in_vmap():
        raise RuntimeError(f"Of torch.func's transforms, trainboost's {name} takes only vmap. Use torch.autograd.")
    tensors: list[Tensor] = []
    inputs, outputs = flatten(tuple, (args, tuple(named.values())), tensors), Template()

    def call(sample: list[Tensor]) -> list[Tensor]:
        (args, values), results = unflatten(inputs, iter(sample)), list[Tensor]()
        outputs[:] = flatten(tuple, [function(*args, **dict(zip(named, values, strict=True)))], results)
        return results

    batched = loop_over_batch(call, tensors)
    return unflatten(outputs, iter(batched))[0]


def encode(values: Iterable[Any]) -> tuple[list[Tensor], list[int], list[float], str | None]:
    """`values` in the types that `torch.library` takes. The text is None if a value has no name to import it by.

    Numbers travel beside the text, so that they may be symbolic. The text needs no table to be read, since compiled
    graphs are cached on disk and outlive the process.
    """
    tensors: list[Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    text = _write(_take_numbers(flatten(tuple, values, tensors), ints, floats))
    return tensors, ints, floats, text


def decode(tensors: list[Tensor], ints: list[int], floats: list[float], text: str) -> tuple[Any, ...]:
    return unflatten(_put_numbers(read(text), iter(ints), iter(floats)), iter(tensors))


def _take_numbers(part: Any, ints: list[Any], floats: list[Any]) -> Any:
    if type(part) is list:
        return [_take_numbers(each, ints, floats) for each in part]
    if type(part) in (int, torch.SymInt):
        ints.append(part)
        return int
    if type(part) in (float, torch.SymFloat):
        floats.append(part)
        return float
    # torch 2.11's compiler fails if `_write` gets an object that is no constant, so `...` stands for those.
    return part if type(part) in CONSTANTS or isinstance(part, (type, FunctionType, BuiltinFunctionType)) else ...


def _put_numbers(part: Any, ints: Iterator[int], floats: Iterator[float]) -> Any:
    if type(part) is list:
        return [_put_numbers(each, ints, floats) for each in part]
    return next(ints) if part is int else next(floats) if part is float else part


@torch.compiler.assume_constant_result
def _write(template: Template) -> str | None:
    try:
        return json.dumps(template, default=_import_name)
    except (AttributeError, ValueError):
        return None


def _import_name(value: Any) -> dict[str, str]:
    name = str(value) if isinstance(value, torch.dtype) else f"{value.__module__}:{value.__qualname__}"
    if resolve_name(name) is not value:
        raise ValueError(f"{name} is not {value!r}.")
    return {"import": name}


@lru_cache(maxsize=1024)
def read(text: str) -> Template:
    return json.loads(text, object_hook=lambda entry: resolve_name(entry["import"]))
