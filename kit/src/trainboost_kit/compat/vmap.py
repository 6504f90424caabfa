"""torch.vmap's private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, _add_batch_dim, _unwrap_batched
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter


def is_in_vmap() -> bool:
    """Under torch.func: whether the innermost transform is `vmap`."""
    return retrieve_current_functorch_interpreter().key() == TransformType.Vmap


def loop_over_batch(function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    """Calls `function` outside the innermost `vmap`, once for each sample, and batches its results."""
    vmap: Any = retrieve_current_functorch_interpreter()
    batches = [_unwrap_batched(tensor, vmap.level()) for tensor in tensors]
    with vmap.lower():
        indices = range(vmap.batch_size())
        results = [function([x if dim is None else x.select(dim, index) for x, dim in batches]) for index in indices]
        stacks = [torch.stack(parts) for parts in zip(*results, strict=True)]
    return [_add_batch_dim(stack, 0, vmap.level()) for stack in stacks]
