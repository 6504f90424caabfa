"""Finds the user's code inside a model: hooks, replaced forwards and custom modules.

Such code may read any tensor that passes through, so a module that has some is called "watched".
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from trainboost_kit.compat.hooks import GLOBAL_HOOKS, HUB_KERNEL

# Their hooks and layers move, cast, shard or transform a tensor, but never pass it to the user's code.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "peft", "trl", "accelerate", "deepspeed", "timm"}
_LIBRARIES |= {"bitsandbytes", "torchao", "compressed_tensors", "gptqmodel", "kernels", "liger_kernel", "flash_attn"}
_LIBRARIES |= {"fla", "mamba_ssm"}
_MUTING = threading.RLock()  # so that hooks are put back in order


def origins(function: Any) -> Iterator[str]:
    """The Python modules that a callable, and each one that it wraps, come from."""
    while function is not None:
        inner = function
        while isinstance(inner, partial | MethodType):
            inner = inner.func if isinstance(inner, partial) else inner.__func__
        if isinstance(inner, FunctionType):  # `functools.wraps` changes the first, and not the second
            yield inner.__module__ or ""
            yield inner.__globals__.get("__name__", inner.__module__) or ""
        else:
            yield type(inner).__module__
        function = getattr(function, "__wrapped__", None)


def is_user_code(function: Any) -> bool:
    return not all(map(_is_library, origins(function)))


@cache
def _is_library(name: str) -> bool:
    return name.startswith("trainboost") or name.partition(".")[0] in _LIBRARIES


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def has_user_hook(module: nn.Module) -> bool:
    return _holds_users(hook_tables(module))


def has_global_hook() -> bool:
    """Whether the user has registered a global hook, which runs for every module."""
    return any(GLOBAL_HOOKS) and _holds_users(GLOBAL_HOOKS)


def _holds_users(tables: Iterable[dict[int, Any]]) -> bool:
    return any(is_user_code(hook) for table in tables for hook in table.values())


def has_user_forward(module: nn.Module) -> bool:
    return is_user_code(type(module).forward if HUB_KERNEL in vars(module) else module.forward)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, several times faster, and with a shared module once for each place."""
    found = [root]
    for module in found:
        if children := module._modules:
            found += [each for each in children.values() if each is not None]
    return found


def find_watched(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first of these modules with a hook or forward of the user's."""
    plain: set[Any] = set()  # this runs on every call, so each class and function is checked only once
    for module in modules:
        members = module.__dict__
        forward = getattr(members["forward"], "__func__", module) if "forward" in members else type(module)
        if forward not in plain:
            if has_user_forward(module):
                return module
            plain.add(forward)
        if any(tables := hook_tables(module)) and _holds_users(tables):
            return module
    return None


def move_hooks_outside(module: Any) -> bool:
    """Make the user's pre-hooks run before the libraries', and their hooks after. Returns whether a pre-hook moved."""
    _move_users(module._forward_hooks, to_end=True)
    return _move_users(module._forward_pre_hooks, to_end=False)


def _move_users(table: Any, to_end: bool) -> bool:
    hooks = [*table.items()][:: 1 if to_end else -1]
    users = [key for key, hook in hooks if is_user_code(hook)]
    if not users or users == [key for key, _ in hooks[-len(users) :]]:  # other threads may be reading the table
        return False
    for key in users:
        table.move_to_end(key, last=to_end)
    return True


@contextmanager
def without_user_hooks(modules: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Mute the user's hooks on these modules, and their global ones, for a call that this thread makes itself."""
    tables = [*GLOBAL_HOOKS, *(table for module in modules for table in hook_tables(module) if table)]
    with _MUTING if _holds_users(tables) else nullcontext():
        muted = [(table, key, hook) for table in tables for key, hook in table.items() if is_user_code(hook)]
        for table, key, hook in muted:
            table[key] = _for_other_threads(hook)
        try:
            yield
        finally:
            for table, key, hook in muted:
                if key in table:  # another thread may have removed it
                    table[key] = hook


def _for_other_threads(hook: Callable[..., Any]) -> Callable[..., Any]:
    muted = threading.get_ident()
    return wraps(hook)(lambda *args: None if threading.get_ident() == muted else hook(*args))
