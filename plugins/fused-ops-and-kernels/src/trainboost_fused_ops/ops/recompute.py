"""Lets a layer keep the recipe for its input instead of the input.

A norm's output, and the gated product, take one pass to rebuild from tensors that backward keeps anyway. The op that
makes such a tensor calls `offer`. The ops that would store it call `save` and `restore`. Ingredients go through
`save_for_backward`, so checkpointing and offloading treat them like any other activation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainboost_kit.compat.torch import version_of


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


@dataclass
class _Recipe:
    rebuild: _Rebuilder
    ingredients: tuple[Tensor, ...]
    versions: list[int]


_RECIPES = WeakIdKeyDictionary()


def wanted() -> bool:
    """Whether a recipe could be used. The compiler makes its own choice of what to recompute."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def offer(result: Tensor, function: Callable[..., Tensor], *ingredients: Tensor) -> None:
    """Note that `function(*ingredients)` gives `result` again."""
    if not any(tensor.is_inference() for tensor in (result, *ingredients)):
        ingredients = tuple(tensor.detach() for tensor in ingredients)
        _RECIPES[result] = _Recipe(_Rebuilder(function), ingredients, _versions(result, *ingredients))


def has_recipe(x: Tensor) -> bool:
    recipe = _RECIPES.get(x)
    return recipe is not None and recipe.versions == _versions(x, *recipe.ingredients)


def save(ctx: Any, x: Tensor | None, *others: Tensor | None) -> None:
    """Like `ctx.save_for_backward(x, *others)`."""
    recipe = _RECIPES[x] if x is not None and has_recipe(x) else None
    ctx.rebuild, ctx.other_count = recipe and recipe.rebuild, len(others)
    ctx.save_for_backward(*others, *(recipe.ingredients if recipe else (x,)))
    if recipe:
        recipe.rebuild.readers += 1


def restore(ctx: Any) -> tuple[Any, ...]:
    """Like `ctx.saved_tensors`."""
    saved = ctx.saved_tensors
    others, rest = saved[: ctx.other_count], saved[ctx.other_count :]
    return ctx.rebuild(*rest) if ctx.rebuild else rest[0], *others


def save_all(ctx: Any, *tensors: Tensor | None) -> None:
    """Like `save`, but any of them may have a recipe."""
    recipes = [_RECIPES[x] if x is not None and has_recipe(x) else None for x in tensors]
    parts = [each.ingredients if each else (x,) for x, each in zip(tensors, recipes, strict=True)]
    ctx.rebuilds = [(each and each.rebuild, len(part)) for each, part in zip(recipes, parts, strict=True)]
    ctx.save_for_backward(*chain.from_iterable(parts))
    for recipe in filter(None, recipes):
        recipe.rebuild.readers += 1


def restore_all(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    return [rebuild(*islice(saved, count)) if rebuild else next(saved) for rebuild, count in ctx.rebuilds]


def _versions(*tensors: Tensor) -> list[int]:
    # An in-place change makes the recipe stale.
    return list(map(version_of, tensors))
