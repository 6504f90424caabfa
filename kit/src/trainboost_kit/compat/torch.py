"""torch's private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

Convolution = nn.modules.conv._ConvNd
without_dispatch_modes = _disable_current_modes
without_torch_function = torch._C.DisableTorchFunction
fp32_precision_of = torch._C._get_fp32_precision_getter
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_in_functorch = torch._C._are_functorch_transforms_active
current_backward_id = torch._C._current_graph_task_id
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
add_to_each, multiply_each = torch._foreach_add_, torch._foreach_mul_

unsafe_view = torch.ops.aten._unsafe_view
to_copy = torch.ops.aten._to_copy
flash_attention = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward
efficient_attention = torch.ops.aten._efficient_attention_forward
efficient_attention_backward = torch.ops.aten._efficient_attention_backward
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute that `module.compile()` sets, which then runs in place of the module's hooks and forward."""


def onednn_linear() -> Any:
    """Only builds with oneDNN have it."""
    return torch.ops.mkldnn._linear_pointwise


def schema_of(op: Any) -> Any:
    return op._schema


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def hooked_call(module: nn.Module) -> Callable[..., Any]:
    """Runs the module's hooks and forward, whatever `CALL_OVERRIDE` holds."""
    return module._call_impl


def exclude_from_ddp(model: Any, names: list[str]) -> None:
    model._ddp_params_and_buffers_to_ignore = names


def is_in_forward_mode() -> bool:
    """Whether `torch.func.jvp`, or a dual level of autograd, is under way."""
    return torch.autograd.forward_ad._current_level >= 0
