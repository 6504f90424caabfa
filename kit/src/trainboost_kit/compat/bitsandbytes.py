"""What importing bitsandbytes does."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch


def import_ahead_of_peft() -> None:
    """PEFT imports it for any adapter. It then calls `torch.compile` on functions that few runs use, which imports
    all of Inductor. Imported from here, each of those functions is compiled when it is first called."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    stock = torch.compile

    def deferred(function: Callable[..., Any] | None = None, **options: Any) -> Any:
        if function is None:
            return partial(deferred, **options)
        compiled = cache(partial(stock, function, **options))
        return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    torch.compile = deferred  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        torch.compile = stock
