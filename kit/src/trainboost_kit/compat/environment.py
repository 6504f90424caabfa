"""A private name of `os.environ`, whose own `get` raises and catches two errors for a variable that isn't set."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any


def variable_reader(name: str) -> Callable[[], Hashable]:
    """A quick function whose result changes whenever the environment variable does."""
    environment: Any = os.environ
    return partial(environment._data.get, environment.encodekey(name))
