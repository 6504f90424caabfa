"""Stands in for the kernels that transformers fetches from the Hub. Like the real ones, they are for CUDA only."""

import inspect
from importlib import import_module
from typing import Any

FETCHED: list[str] = []
"""The name of each layer that was asked for."""


def _fetch(repository: Any, stock: Any) -> type:
    import torch
    from huggingface_hub import is_offline_mode

    FETCHED.append(repository.layer_name)
    if is_offline_mode():  # the real load then fails in its own way, and reaches no network
        return repository.load()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args[0].is_cuda:
            raise NotImplementedError(f"Could not run the Hub kernel {repository.layer_name} on the 'CPU' backend.")
        if stock.__name__ == "Func":  # a function's wrapper, whose forward would come back here
            return inspect.getclosurevars(stock.forward).nonlocals["func"](*args, **kwargs)
        return stock.forward(self, *args, **kwargs)

    return type(repository.layer_name, (torch.nn.Module,), {"forward": forward, "can_torch_compile": True})


def install() -> None:
    vars(import_module("kernels._internals.layer.layer"))["_get_layer_memoize"] = _fetch
