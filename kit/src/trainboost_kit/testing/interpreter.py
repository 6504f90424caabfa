"""Runs Triton kernels on a CPU, with the interpreter's blind spots closed.

Triton's own interpreter gets bfloat16 wrong, reads and writes anywhere without complaint, and fills masked lanes with
zeros when `other=` is missing. It shows what a kernel's source means: not its speed, its races or its compiled code.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from trainboost_kit.kernels.devices import Hardware
from trainboost_kit.testing.cpu_as_gpu import H100, cpu_as_gpu


@contextmanager
def interpreted(hardware: Hardware = H100) -> Iterator[Counter[str]]:
    """Treat the CPU as that GPU, with its Triton launches interpreted. Yields the count of launches by kernel."""
    launches: Counter[str] = Counter()
    with corrected_interpreter() as interpret:

        def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
            launches[f"{kernel.fn.__module__}.{kernel.fn.__name__}"] += 1
            interpret(kernel, *args, **kwargs)

        with cpu_as_gpu(run, hardware):
            yield launches


@contextmanager
def corrected_interpreter() -> Iterator[Callable[..., None]]:
    """Yields a function with the signature of `JITFunction.run`, which interprets the launch."""
    extents: list[tuple[int, int]] = []
    builder = interpreter.interpreter_builder

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        extents[:] = [_extent(arg) for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
        with np.errstate(all="ignore"):
            _interpret(kernel.fn).run(*args, **kwargs)

    with (
        mock.patch.object(JITFunction, "__call__", _call_helper),
        mock.patch.multiple(InterpreterBuilder, **_bfloat16_fixes(), **_memory_checks(extents)),
        mock.patch.object(InterpreterBuilder, "get_bf16", _bfloat16_constant, create=True),
        mock.patch.multiple(interpreter, _patch_lang_tensor=_with_loop_bounds(), _implicit_cvt=_with_float32_scalars()),
        # These only save time. The interpreter computes each integer operation's overflow test, and then drops it.
        mock.patch.multiple(interpreter, _patch_lang=_cached_patch_lang(), _get_np_dtype=_cached_np_dtype()),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield run


_interpret = cache(InterpretedFunction)


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    # Triton's own version patches the language again and never undoes that, which would break a later real compile.
    return _interpret(helper.fn).rewrite()(*args, **kwargs)


def _cached_patch_lang() -> Callable[[Any], Any]:
    """Triton scans its whole language on every launch, to replace the built-ins. This scans it once."""
    original = interpreter._patch_lang

    @cache
    def replacements() -> dict[tuple[Any, str], Any]:
        scope = original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        found = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
        scope.restore()
        return found

    def patch(kernel: Any) -> Any:
        scope = interpreter._LangPatchScope()
        for (owner, name), value in replacements().items():
            scope.set_attr(owner, name, value)
        return scope

    return patch


def _cached_np_dtype() -> Callable[[Any], Any]:
    original, cached = interpreter._get_np_dtype, cache(interpreter._get_np_dtype)
    return lambda dtype: original(dtype) if isinstance(dtype.scalar, tl.pointer_type) else cached(dtype.scalar)


def _with_loop_bounds() -> Callable[[Any, Any], None]:
    """Triton 3.6 can't use a run-time value as a loop bound under NumPy 2.4."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch


def _with_float32_scalars() -> Callable[[Any], Any]:
    """A compiled kernel gets a float argument as a float32 scalar. The interpreter leaves it a Python float."""
    original = interpreter._implicit_cvt

    def convert(argument: Any) -> Any:
        if isinstance(argument, float):
            return tl.tensor(TensorHandle(np.array([argument], dtype=np.float32), tl.float32), tl.float32)
        return original(argument)

    return convert


def _widen(handle: Any) -> Any:
    """The interpreter holds bfloat16 as raw uint16."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data: Any) -> Any:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _bfloat16_constant(builder: Any, value: float) -> Any:
    return _narrow([value])


def _bfloat16_fixes() -> dict[str, Any]:
    def converting(original: Callable[..., Any]) -> Callable[..., Any]:
        def convert(builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
            if target.scalar == tl.bfloat16:
                return _narrow(_widen(source).data)
            if source.dtype.scalar == tl.bfloat16:
                return builder.cast_impl(_widen(source), target)
            return original(builder, source, target, *rounding)

        return convert

    def computing(original: Callable[..., Any], keeps_wide: bool = False) -> Callable[..., Any]:
        def compute(builder: Any, *args: Any) -> Any:
            narrow = any(isinstance(arg, TensorHandle) and arg.dtype.scalar == tl.bfloat16 for arg in args)
            result = original(builder, *(_widen(arg) if isinstance(arg, TensorHandle) else arg for arg in args))
            return _narrow(result.data) if narrow and not keeps_wide and result.data.dtype != bool else result

        return compute

    return {
        **{name: converting(getattr(InterpreterBuilder, name)) for name in ("cast_impl", "create_fp_to_fp")},
        **{
            name: computing(getattr(InterpreterBuilder, name), keeps_wide=name == "create_dot")
            for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_dot")
        },
    }


def _memory_checks(extents: list[tuple[int, int]]) -> dict[str, Any]:
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    atomic = InterpreterBuilder.create_atomic_rmw

    def checked(pointers: Any, mask: Any) -> Any:
        # Triton 3.9 makes integers of a mask that has a scalar condition in it, and then refuses them.
        mask = TensorHandle(np.broadcast_to(mask.data, pointers.data.shape).astype(bool), tl.int1)
        live = pointers.data[mask.data]
        if live.size and not any(start <= live.min() and live.max() < end for start, end in extents):
            raise IndexError("a lane's address lies outside the kernel's tensors")
        return mask

    def checked_load(builder: Any, pointers: Any, mask: Any, other: Any, *options: Any) -> Any:
        if other is None:  # all bits set: NaN, or -1
            dtype = pointers.get_element_ty()
            blank = np.zeros(pointers.data.shape, interpreter._get_np_dtype(dtype))
            blank.reshape(-1).view(np.uint8)[:] = 255
            other = TensorHandle(blank, dtype)
        return load(builder, pointers, checked(pointers, mask), other, *options)

    def checked_store(builder: Any, pointers: Any, values: Any, mask: Any, *options: Any) -> Any:
        return store(builder, pointers, values, checked(pointers, mask), *options)

    def checked_atomic(builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *options: Any) -> Any:
        return atomic(builder, operation, pointers, values, checked(pointers, mask), *options)

    return {
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "create_atomic_rmw": checked_atomic,
    }


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (span * tensor.element_size() if tensor.numel() else 0)
