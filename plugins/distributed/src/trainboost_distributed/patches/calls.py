"""Intercepts a module's calls, and gathers the ranks' batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_distributed.ranks import Group, gather_objects
from trainboost_kit.compat.torch import CALL_OVERRIDE, hooked_call, tree_map_only
from trainboost_kit.outputs.readers import Readers
from trainboost_kit.patching.threads import in_this_thread

Batch = dict[str, Any]


def intercept(module: nn.Module, function: Callable[..., Any]) -> None:
    """Have `module(...)` run `function(call, ...)`, where `call` runs the module with all its hooks.

    This is the slot that `module.compile()` uses. In `forward`, we would be inside other plugins' hooks and FSDP's.
    """
    vars(module)[CALL_OVERRIDE] = partial(function, hooked_call(module))


def as_batch(args: tuple[Any, ...], kwargs: Batch) -> Batch:
    return {**dict(zip(("input_ids", "attention_mask"), args, strict=False)), **kwargs}


def gather_batches(batch: Batch, group: Group, device: torch.device) -> list[Batch]:
    """The trainer hands each rank a batch of its own. Ranks that share one model must each run all of theirs."""
    batches = gather_objects(tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), batch), group)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), batches)


@contextmanager
def gathered(model: nn.Module, batch: Batch, group: Group, device: torch.device) -> Iterator[tuple[list[Batch], Any]]:
    """`gather_batches`, and for each batch what to pass to `Readers.trusting`.

    All ranks must skip the same work, so a user's hook or custom loss on one rank counts on all.
    """
    readers = Readers.of(model)
    trusted = readers.trusted_batch
    labels = None if trusted is None else {"labels": None if "labels" in batch else trusted.get("labels")}
    found = gather_batches({"batch": batch, "labels": labels, "watcher": readers.watcher()}, group, device)
    is_trusted = all(each["labels"] is not None for each in found)
    watcher = next(filter(None, (each["watcher"] for each in found)), None)
    with in_this_thread(readers, "other_ranks_watcher", watcher):
        yield [each["batch"] for each in found], [each["labels"] if is_trusted else None for each in found]
