"""What torch, PEFT, accelerate's device hooks and the `kernels` package leave on a module."""

import re

from torch import nn
from torch.nn.modules import module as modules

GLOBAL_HOOKS = (
    modules._global_forward_pre_hooks,
    modules._global_forward_hooks,
    modules._global_backward_pre_hooks,
    modules._global_backward_hooks,
)
UNCALLED_TABLES = frozenset(
    name for name in vars(nn.Module()) if re.search("state_dict|persistent|with_kwargs|always_called", name)
)
"""A module's tables that no call reads, or that change only with its tables of hooks."""
ADAPTER_SWITCHES = "_disable_adapters", "_active_adapter", "scaling"
"""The attributes of a PEFT layer that say which adapters it applies, and how strongly."""
DEVICE_HOOK, HOOKED_FORWARD = "_hf_hook", "_old_forward"
HUB_KERNEL = "_kernel_repo"
HUB_FUNCTIONS = "_kernel_funcs"
"""Holds a module's Hub kernels for plain functions, by name."""


def forward_slot(module: nn.Module) -> str:
    """Where a new forward goes. accelerate's device hooks keep the real one aside, and load its weights first."""
    return HOOKED_FORWARD if hasattr(module, DEVICE_HOOK) and HOOKED_FORWARD in vars(module) else "forward"


def has_gradient_hook(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
