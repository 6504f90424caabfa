"""Checks the library ops behind a function with `torch.library.opcheck`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainboost_kit.testing.cases import run_both_ways


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "trainboost":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def check_op(function: Callable[..., Any], *args: Any) -> list[str]:
    """Runs forward and backward, checks each `Op` that they call against its fake, and returns the ops' names."""
    with _Recorder() as recorder:
        run_both_ways(function, args)
    if not recorder.calls:
        raise AssertionError("The function called no op that has a fake.")
    for op, (tensors, *others) in recorder.calls:
        torch.library.opcheck(op, ([tensor.detach() for tensor in tensors], *others))
    return [op.name().removeprefix("trainboost::") for op, _ in recorder.calls]
