"""torch's private names that CUDA graphs need."""

import torch

copy_each = torch._foreach_copy_


def has_saved_tensor_hooks() -> bool:
    """Whether the caller offloads or checkpoints what is saved for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
