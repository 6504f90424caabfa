"""Has a model on a CPU reuse the memory of its large tensors, as torch does on a GPU. The pool is in csrc/.

With malloc alone, a step faults its largest tensors in afresh, and small objects settle in the gaps that the others
leave, until the heap is several times what is in use. The pool serves only the threads that run such a model, and keeps
no more than a pass had in use. It empties when training ends or pauses, and after each pass of inference.
"""

import ctypes
import os
import platform
import sys
import weakref
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainboost import allocator
from trainboost_kit.compat.cpu_allocator import CHECKED_VERSIONS, allocator_functions

POOL_VARIABLE = "TRAINBOOST_BUFFER_POOL"

_TRAINING: dict[int, Callable[[], object]] = {}  # a finalizer, by the id of each model that has run with gradients
_PASSES: set[tuple[int, int]] = set()  # each open one's thread and owner; after Ctrl-C, the owner's next pass closes it
_installed: ctypes.CDLL | None = None


def pool_buffers(model: nn.Module) -> None:
    """From now on, the large CPU tensors of this model's forward and backward passes come from the pool."""
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True, prepend=True)
        model.register_forward_hook(_after_forward, always_call=True)


def has_pool() -> bool:
    """Whether `pool_buffers` has any effect in this process."""
    return _pool() is not None


def pool_problem() -> str | None:
    """Why there is no pool, unless the user has turned it off."""
    return None if _is_turned_off() else _install()


def release_buffers() -> None:
    """Returns the pool's idle memory to the system."""
    if _installed:
        _installed.pool_release()


def idle_bytes() -> int:
    """Memory that is resident, but free for the next tensors."""
    return _installed.pool_idle_bytes() if _installed else 0


class _PoolSteps(TrainerCallback):
    """Makes a pass of each whole step, with its loss, its other models and any compiled code."""

    def on_step_begin(self, args: TrainingArguments, *unused: Any, model: nn.Module, **kwargs: Any) -> None:
        if args.device.type == "cpu":
            _begin_pass(self, model, trains=True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        _end_pass(self)
        if control.should_save or control.should_evaluate:  # their bytes and arrays can't use the pool's idle pages
            release_buffers()

    on_epoch_end = on_step_end

    def on_train_end(self, *unused: Any, model: nn.Module, **kwargs: Any) -> None:
        for module in model.modules():
            if finalizer := _TRAINING.get(id(module)):
                finalizer()


POOL_CALLBACK = _PoolSteps()
"""For a plugin that calls `pool_buffers` to return from `callbacks`."""


def _before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        first = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if type(first) is Tensor and first.is_cpu:
            _begin_pass(model, model, torch.is_grad_enabled())


def _after_forward(model: nn.Module, *unused: Any) -> None:
    if not torch.compiler.is_compiling():
        _end_pass(model)


def _begin_pass(owner: object, model: nn.Module, trains: bool) -> None:
    if pool := _pool():
        if trains and id(model) not in _TRAINING:
            allocator.trim_heap()  # what loading has freed would otherwise stay resident, with nothing to reuse it
            _TRAINING[id(model)] = weakref.finalize(model, _end_training, pool, id(model))
        _PASSES.add((get_ident(), id(owner)))
        pool.pool_begin_pass()


def _end_pass(owner: object) -> None:
    if _installed and (key := (get_ident(), id(owner))) in _PASSES:
        _PASSES.discard(key)
        _installed.pool_set_state(bool(_PASSES), bool(_TRAINING))


def _end_training(pool: ctypes.CDLL, key: int) -> None:
    _TRAINING.pop(key, None)  # two threads may each have registered this
    if not _TRAINING:
        _PASSES.clear()  # an error may have left a step open
    pool.pool_set_state(bool(_PASSES), bool(_TRAINING))
    pool.pool_release()


def _pool() -> ctypes.CDLL | None:
    return None if _is_turned_off() or _install() else _installed


def _is_turned_off() -> bool:
    return allocator.returns_freed_memory or os.environ.get(POOL_VARIABLE) == "0"


@cache
def _install() -> str | None:
    """Wraps torch's allocator, or says why not."""
    global _installed
    path = files("trainboost_kit") / "cpu_kernels.so"
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "it needs Linux on x86-64 or aarch64"
    if ".".join(torch.__version__.split(".")[:2]) not in CHECKED_VERSIONS:
        return f"this trainboost-kit has it only for torch {CHECKED_VERSIONS[0]} to {CHECKED_VERSIONS[-1]}"
    try:
        library = ctypes.CDLL(str(path))
        library.pool_install.restype, library.pool_idle_bytes.restype = ctypes.c_bool, ctypes.c_size_t
        _installed = library if library.pool_install(allocator_functions()) else None
    except (OSError, AttributeError) as error:
        return f"it doesn't load ({error}); install a C++ compiler and reinstall trainboost-kit"
    return None if _installed else "torch's default CPU allocator has been replaced"
