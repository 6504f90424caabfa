"""Lets a layer save the recipe for its input instead of the input.

A norm's output, and the gated product, take one pass to rebuild from tensors that backward saves anyway. The op that
makes such a tensor calls `offer`. An op that would save it saves `pack(x)`, and its backward calls `unpack`.
Checkpointing and offloading treat a recipe's ingredients like any other saved tensors.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_kit.compat.torch import is_in_functorch, version_of


class _Rebuilder:
    """Rebuilds a tensor once for all the layers that read it (query, key and value), and drops it after the last."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.readers = 0
        self._function = function
        self._value: Tensor | None = None

    def __call__(self, *ingredients: Tensor) -> Tensor:
        value = self._function(*ingredients) if self._value is None else self._value
        self.readers -= 1
        self._value = value if self.readers > 0 else None
        return value


class Recipe(NamedTuple):
    rebuild: _Rebuilder
    ingredients: tuple[Tensor, ...]


Packed = Tensor | Recipe

_RECIPES: dict[int, tuple[Recipe, list[int], object]] = {}
"""By a tensor's id: its recipe, the versions at which that holds, and a weak reference that drops the entry."""


def is_enabled() -> bool:
    """Whether a recipe could be used. The compiler makes its own choice of what to recompute, and vmap loops."""
    return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_in_functorch())


def offer(result: Tensor, function: Callable[..., Tensor], *ingredients: Tensor) -> None:
    """Note that `function(*ingredients)` gives `result` again."""
    tensors, key = (result, *ingredients), id(result)
    if not any(map(Tensor.is_inference, tensors)):
        recipe = Recipe(_Rebuilder(function), tuple(map(Tensor.detach, ingredients)))
        _RECIPES[key] = recipe, list(map(version_of, tensors)), weakref.ref(result, partial(_RECIPES.pop, key))


def find_recipe(x: Tensor) -> Recipe | None:
    """None if `x` has none, or if a change in place has made it stale."""
    recipe, versions, _ = _RECIPES.get(id(x), (None, None, None))
    return recipe if recipe and versions == list(map(version_of, (x, *recipe.ingredients))) else None


def pack(x: Tensor) -> Packed:
    """The recipe of `x` if it has one, or else `x` itself."""
    if not (is_enabled() and (recipe := find_recipe(x))):
        return x
    recipe.rebuild.readers += 1
    return recipe


def unpack(packed: Packed) -> Tensor:
    return packed.rebuild(*packed.ingredients) if isinstance(packed, Recipe) else packed
