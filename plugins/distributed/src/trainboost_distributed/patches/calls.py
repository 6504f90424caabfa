"""Takes over a model's calls, and reads their batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_distributed.ranks import Group, gather_objects
from trainboost_kit.compat.torch import CALL_OVERRIDE, hooked_call, tree_map_only
from trainboost_kit.patching.readers import Readers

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


def wants_only_loss(model: nn.Module, batch: Batch) -> bool:
    """Whether the caller reads scores or a loss, and no logits."""
    is_training = model.training and torch.is_grad_enabled() and batch.get("labels") is not None
    return bool(batch.get("fused_lm_head")) or (is_training and Readers.of(model).trusted_batch is not None)
