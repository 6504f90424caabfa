"""Lets a plugin wrap one of transformers' attention implementations, and other plugins find out which it wraps."""

from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

_WRAPPED: dict[str, str] = {}


def register_wrapper(name: str, wraps: str, attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    """Register an implementation `name` that gives the results of the one that it `wraps`, with its quirks."""
    _WRAPPED[name] = wraps
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)


def applies_softcap(name: str) -> bool:
    """Whether this implementation soft-caps scores. Older transformers let SDPA ignore a cap; newer ones refuse it."""
    return applies_softcap(_WRAPPED[name]) if name in _WRAPPED else name != "sdpa"
