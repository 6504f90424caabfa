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


class Recipe(NamedTuple):
    op: Callable[..., Tensor]
    ingredients: tuple[Tensor, ...]
    options: tuple[object, ...]


Packed = Tensor | Recipe

_RECIPES: dict[int, tuple[Recipe, list[int], object]] = {}
"""By a tensor's id: its recipe, the versions at which that holds, and a weak reference that drops the entry."""


def is_enabled() -> bool:
    """Whether a recipe could be used. The compiler makes its own choice of what to recompute, and vmap loops."""
    return torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_in_functorch())


def offer(result: Tensor, op: Callable[..., Tensor], ingredients: tuple[Tensor, ...], *options: object) -> None:
    """Note that `op(*ingredients, *options)` gives `result` again."""
    tensors, key = (result, *ingredients), id(result)
    if not any(map(Tensor.is_inference, tensors)):
        recipe = Recipe(op, tuple(map(Tensor.detach, ingredients)), options)
        _RECIPES[key] = recipe, list(map(version_of, tensors)), weakref.ref(result, partial(_RECIPES.pop, key))


def find_recipe(x: Tensor) -> Recipe | None:
    """None if `x` has none, or if a change in place has made it stale."""
    recipe, versions, _ = _RECIPES.get(id(x), (None, None, None))
    return recipe if recipe and versions == list(map(version_of, (x, *recipe.ingredients))) else None


def pack(x: Tensor) -> Packed:
    """The recipe of `x` if it has one, or else `x` itself."""
    return (is_enabled() and find_recipe(x)) or x


def unpack(packed: Packed) -> Tensor:
    return packed.op(*packed.ingredients, *packed.options) if isinstance(packed, Recipe) else packed
