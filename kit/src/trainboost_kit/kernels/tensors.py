"""Helpers for the bodies of ops: dtypes and autocast, views of a tensor as rows, and matrix products."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.torch import count_dispatch_modes, current_backward_id, fp32_precision_of, is_in_functorch
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.kernels.devices import describe

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}
"""Each library op's Python body, by name. A dispatch mode or a tensor subclass calls it to see inside the op."""
PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})

# oneDNN compiles each shape, which takes longer than a smaller product would save.
_ONEDNN_LEAST_SIDE, _ONEDNN_LEAST_WORK = 32, 1 << 24
_MIN_INT16_TERMS = 16  # with fewer, widening is faster, and exact


def is_traced() -> bool:
    """Whether torch.compile, a dispatch mode or torch.func is tracing this call."""
    return torch.compiler.is_compiling() or count_dispatch_modes() > 0 or is_in_functorch()


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast is off on the first argument's device while `function` runs."""
    return wraps(function)(lambda *args: without_autocast_on(device_type(args[0]), function, args))


def without_autocast_on(kind: str, function: Callable[..., Any], args: Iterable[Any]) -> Any:
    """`function(*args)` with autocast off on this kind of device. `torch.autocast` is much slower."""
    if not _is_autocast_on(kind):
        return function(*args)
    torch.set_autocast_enabled(kind, False)
    try:
        return function(*args)
    finally:
        torch.set_autocast_enabled(kind, True)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in less host time when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device from pinned memory, since CUDA may wait for the device before it copies pageable memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which stock PyTorch would multiply by `tensor` right now."""
    if _is_autocast_on(kind := device_type(tensor)) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def is_in_backward() -> bool:
    """Whether a backward pass is running, which includes a checkpointed layer's recomputation."""
    return current_backward_id() != -1


def dot_precision() -> str:
    """For `tl.dot` on float32. Triton's default is TF32; this follows torch's switch instead."""
    return "tf32" if fp32_precision_of("cuda", "matmul") == "tf32" and torch.version.hip is None else "ieee"


def require_floats(**tensors: Tensor) -> None:
    """Raise unless the tensors hold floats, since a kernel would read their memory as such."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {tensor.dtype}.")


def widen(tensor: Tensor) -> Tensor:
    """The tensor in float32, or in its own dtype if that is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if neighbours along its last dimension aren't neighbours in memory."""
    return tensor if tensor.stride()[-1] == 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix with one row for each vector along the last dimension. Rows may lie any distance apart."""
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
    return rows if rows.stride()[1] == 1 else rows.clone(memory_format=torch.contiguous_format)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Fresh `rows` with the leading dimensions of `like`. Not a tracked view, so callers may change it in place."""
    *leading, _ = like.shape
    return rows.contiguous().view(*leading, rows.shape[-1]).detach()


def matmul(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """`scale * left @ right + bias` in the dtype of `left`. A CPU that would emulate that uses int16 or float32.

    `out`, if given, receives the result. It may be `bias` itself, and on such a CPU it may be float32.
    """
    dtype = left.dtype
    if not left.is_cuda and not getattr(right, "is_streamed", False):  # that one multiplies its own tiles
        if uses_int16(dtype, left.device) and _suits_int16(left, right, bias, out):
            return int16.product(left, right, bias, out, scale)
        if (product := _cpu_product(left, right, bias, scale)) is not None:
            return cast(product, dtype) if out is None else out.copy_(product)
    if right.dtype != dtype:
        right = right.to(dtype)
    if out is None:
        # Letting torch allocate takes less host time, but only an `out` keeps autocast away.
        if scale == 1 and not _is_autocast_on(device_type(left)):
            return left.mm(right) if bias is None else cast(bias, dtype).addmm(left, right)
        out = left.new_empty(left.shape[0], right.shape[1])
    if out is bias and scale == 1:
        return out.addmm_(left, right)
    if bias is not None:
        return torch.addmm(cast(bias, dtype), left, right, alpha=scale, out=out)
    # Scaling afterwards would round twice.
    return torch.mm(left, right, out=out) if scale == 1 else out.addmm_(left, right, beta=0, alpha=scale)


def uses_int16(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products in this dtype take the kernel of int16.py."""
    return dtype == torch.bfloat16 and describe(device).is_cpu and cpu.bfloat16_method() == "int16"


def _suits_int16(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> bool:
    """It reads memory directly and records no gradient. Shapes that don't fit are left for torch to report."""
    tensors = [each for each in (left, right, bias, out) if each is not None]
    if is_traced() or not all(
        type(each) in PLAIN_TENSORS and each.dtype in int16.DTYPES and each.is_cpu for each in tensors
    ):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    fits = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0] >= _MIN_INT16_TERMS
    return fits and (out is None or out.shape == (left.shape[0], right.shape[1]))


def _cpu_product(left: Tensor, right: Tensor, bias: Tensor | None, scale: float) -> Tensor | None:
    """In float32 or by oneDNN, if either is faster than `torch.mm`."""
    dtype = left.dtype
    if is_emulated(dtype, left.device):
        return matmul(left.float(), right, bias, scale=scale)
    if scale == 1 and suits_onednn(left, right) and (bias is None or _is_onednn_addend(bias, left, right)):
        return cpu.onednn_product(left, cast(right, dtype), None if bias is None else cast(bias, dtype))
    return None


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN is faster than `torch.mm` for these matrices, and can read them without a copy."""
    if not left.is_cpu or left.dtype != torch.float32 or is_traced():
        return False
    return (
        type(left) in PLAIN_TENSORS
        and type(right) in PLAIN_TENSORS
        and min(*left.shape, right.shape[1]) >= _ONEDNN_LEAST_SIDE
        and left.numel() * right.shape[1] >= _ONEDNN_LEAST_WORK
        and cpu.product_library() == "onednn"  # after the sizes, since its first call times the libraries
        and left.is_contiguous()
        and (right.is_contiguous() or right.stride() == (1, right.shape[0]))
    )


def _is_onednn_addend(bias: Tensor, left: Tensor, right: Tensor) -> bool:
    shapes = (right.shape[1],), (left.shape[0], right.shape[1])
    return type(bias) in PLAIN_TENSORS and bias.shape in shapes and bias.is_contiguous()


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch's own products in this dtype are many times slower than in float32."""
    if dtype.itemsize > 2 or not describe(device).is_cpu:
        return False
    return not (dtype == torch.bfloat16 and cpu.bfloat16_method() == "native")


def device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # the last is much slower


def _is_autocast_on(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)
