"""Small tools for writing `torch.library` ops."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from trainboost.allocator import advise_huge_pages
from trainboost.kit import backends

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}
"""Each op's Python body, by name. A dry run calls these to see the scratch memory that an op hides."""


def custom_op(function: Callable[..., Any]) -> Any:
    """Register `function` as `torch.ops.trainboost.<its name>`. It mutates no input, and picks its own dtypes."""
    name = f"trainboost::{function.__name__.strip('_')}"

    @wraps(function)
    def without_autocast(*args: Any) -> Any:
        device_type = args[0].device.type
        if not _autocast_enabled(device_type):
            return function(*args)
        with torch.autocast(device_type, enabled=False):
            return function(*args)

    IMPLEMENTATIONS[name] = without_autocast
    op = torch.library.custom_op(name, without_autocast, mutates_args=())

    def call(*args: Any) -> Any:
        # With no graph to record and nobody tracing, as in backward, the dispatcher would only add Python frames.
        is_watched = torch.compiler.is_compiling() or torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()
        return op(*args) if is_watched or type(args[0]) is not Tensor or args[0].is_meta else without_autocast(*args)

    vars(call).update(register_fake=op.register_fake, register_autograd=op.register_autograd)
    return call


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which stock PyTorch would multiply by `tensor` right now."""
    if _autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def is_in_backward() -> bool:
    """So also while a checkpointed layer is recomputed."""
    return torch._C._current_graph_task_id() != -1


def dot_precision() -> str:
    """For `tl.dot` on float32. Triton's default is TF32; this follows torch's switch instead."""
    return "tf32" if torch.version.hip is None and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def require_floats(**tensors: Tensor) -> None:
    """A kernel would read any other tensor's memory as floats."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {tensor.dtype}.")


def widen(tensor: Tensor) -> Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if neighbours along its last dimension aren't neighbours in memory."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix with one row for each vector along the last dimension. Rows may lie any distance apart."""
    return unit_stride(tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1]))


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Fresh `rows` with the leading dimensions of `like`. Not a tracked view, so callers may change it in place."""
    return torch.ops.aten._unsafe_view(rows.contiguous(), (*like.shape[:-1], rows.shape[-1]))


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` in the dtype of `left`, computed in float32 on a CPU that would emulate that dtype."""
    dtype = torch.float32 if _is_emulated(left.dtype, left.device) else left.dtype
    operands = left.to(dtype), right.to(dtype)
    out = new_matrix(left, (len(left), right.shape[1]), dtype)
    product = torch.mm(*operands, out=out) if bias is None else torch.addmm(bias.to(dtype), *operands, out=out)
    return product.to(left.dtype)


def new_matrix(like: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, for a result that may be large."""
    out = like.new_empty(shape, dtype=dtype)
    # glibc maps a block this large afresh every time, and faulting it in takes about as long as filling it.
    if out.is_cpu and type(out) is Tensor and out.nbytes >= 32 << 20:
        advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def _is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype.itemsize > 2 or device.type != "cpu" or backends.runs_triton(device):
        return False
    return not (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())


def _autocast_enabled(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
