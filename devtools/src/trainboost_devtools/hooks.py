"""Lets a test watch a fast path. A hook of its own would count as a user's, and get stock's shapes."""

from collections.abc import Callable
from typing import Any


def unnoticed(hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: hook(*args)
