"""torch's private names that CUDA graphs need."""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch.cuda.memory import _cuda_endAllocateToPool  # type: ignore[attr-defined]

copy_each = torch._foreach_copy_
stop_allocating_to_pool = _cuda_endAllocateToPool
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Each rises with every change in place."""
    return [*map(attrgetter("_version"), tensors)]


def has_saved_tensor_hooks() -> bool:
    """Whether the caller offloads or checkpoints what is saved for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
