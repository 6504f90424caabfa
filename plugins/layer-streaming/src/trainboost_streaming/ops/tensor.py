"""What a streamed model has for a weight: a tensor with a shape, a dtype and a device, and no memory.

Views and casts of it stay on disk, products read it a tile at a time, and a lookup reads only its rows. Any other op
reads it whole, for as long as that op takes. So any code that uses a weight stays right, and what autograd saves for
backward costs nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainboost import UnsupportedModelError
from trainboost_kit.compat.torch import (
    disabled_torch_function,
    make_wrapper_subclass,
    schema_of,
    to_copy,
    tree_map_only,
    unsafe_view,
)
from trainboost_kit.contracts.deferred import DeferredTensor, deferred_tensors
from trainboost_kit.kernels.tensors import IMPLEMENTATIONS
from trainboost_streaming.ops.product import can_tile, product
from trainboost_streaming.ops.view import DiskView, joined

aten = torch.ops.aten

_FROZEN = (
    "A streamed weight stays in its file, so it can't be changed, resized or saved. Train and save an adapter, "
    "and fold it in with `trainboost merge`."
)


def _frozen_error() -> UnsupportedModelError:
    if deferred_tensors() is None:
        return UnsupportedModelError(_FROZEN)
    return UnsupportedModelError("This model's code changes a weight as it loads, so it can't stream. Load it whole.")


class StreamedTensor(DeferredTensor):
    disk_view: DiskView
    is_streamed = True
    """Tells the kit's `matmul` to leave the product to this class, with no cast."""

    def __new__(cls, view: DiskView) -> Self:
        layout = view.layout
        with torch.inference_mode(False):  # a view of an ordinary tensor is ordinary in any mode
            tensor: Any = make_wrapper_subclass(
                cls, layout.shape, layout.stride(), dtype=view.dtype, device=view.reader.device
            )
        tensor.disk_view = view
        return tensor

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.set_.source_Tensor and args[0] is args[1]:
            return args[0]  # parametrisations do this, and PEFT adapts a router with one
        if schema_of(func).is_mutable and any(isinstance(target, cls) for target in (args[0], kwargs.get("out"))):
            raise _frozen_error()
        if schema_of(func).name in IMPLEMENTATIONS:  # our own ops are made of PyTorch's
            return IMPLEMENTATIONS[schema_of(func).name](*args)
        # Without autograd, as in inference mode, composite ops arrive undecomposed.
        if func.namespace == "aten" and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        rule = _RULES.get(func.overloadpacket, _view if func.is_view else None)
        if rule is not None and (result := rule(func, *args, **kwargs)) is not None:
            return result

        def read(tensor: StreamedTensor) -> Tensor:
            tensor.disk_view.reader.streamed.fallbacks[f"{func.overloadpacket} read a weight whole"] += 1
            return tensor.disk_view.read()

        args, kwargs = tree_map_only(cls, read, (args, kwargs))
        return func(*args, **kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Reads the values into memory, except during a load: transformers calls it there without needing them."""
        return self if deferred_tensors() is not None else self.disk_view.read().contiguous(*args, **kwargs)

    def data_ptr(self) -> int:
        raise _frozen_error()

    def tolist(self) -> Any:
        return self.disk_view.read().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` sets it, to a cast of the same bytes."""
        if not isinstance(value, StreamedTensor) or value.disk_view.stored is not self.disk_view.stored:
            raise _frozen_error()
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.disk_view = value.disk_view

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _frozen_error()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy is in memory, so that it can train: PEFT's `modules_to_save` are such copies."""
        values = self.disk_view.read()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _frozen_error()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StreamedTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


# Each rule takes the op and its arguments. It returns None to have the weights read whole.


def _view(func: Any, tensor: StreamedTensor, *args: Any, **kwargs: Any) -> Any:
    view = tensor.disk_view
    if func is aten.as_strided.default or (func is aten.view.dtype and view.casts):
        return None
    layouts = func(view.layout, *args, **kwargs)
    return tree_map_only(Tensor, lambda layout: StreamedTensor(replace(view, layout=layout)), layouts)


def _cast(
    func: Any,
    tensor: StreamedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **others: Any,
) -> Tensor | None:
    if device is None or (device.type == tensor.device.type and device.index in (None, tensor.device.index)):
        return None if dtype in (None, tensor.dtype) else StreamedTensor(tensor.disk_view.cast(dtype))
    if isinstance(tensor, nn.Parameter):
        raise UnsupportedModelError(
            f"The model streams to {tensor.device}, and can't move to {device}. Load it with device_map='{device}'."
        )
    return None


def _mm(func: Any, *args: Any, out: Tensor | None = None, **scales: Any) -> Tensor | None:
    *addend, x, weight = args
    if scales or not isinstance(weight, StreamedTensor) or x.dtype != weight.dtype or not can_tile(weight.disk_view):
        return None
    if x.shape[1] != len(weight) or any(isinstance(each, StreamedTensor) for each in (x, *addend)):
        return None
    out = args[0] if func.overloadpacket is aten.addmm_ else out
    return product(x, weight.disk_view, addend[0] if addend else None, out)


def _bmm(func: Any, x: Tensor, weight: Tensor, **others: Any) -> Tensor | None:
    """`matmul` repeats the weight for each row of a batch that it can't flatten in place."""
    if others or not isinstance(weight, StreamedTensor) or not (len(weight) == 1 or weight.stride(0) == 0):
        return None
    return torch.mm(x.flatten(0, 1), weight[0]).unflatten(0, x.shape[:2])


def _embedding(func: Any, weight: Tensor, indices: Tensor, *for_backward: Any) -> Tensor | None:
    return weight.disk_view.rows(indices) if isinstance(weight, StreamedTensor) and weight.is_contiguous() else None


def _join(func: Any, tensors: Sequence[Any], dim: int = 0, **others: Any) -> Tensor | None:
    """For a loader that stacks experts, or concatenates a gate and its up projection."""
    if others or deferred_tensors() is None or not all(isinstance(each, StreamedTensor) for each in tensors):
        return None
    parts = [each.unsqueeze(dim) if func.overloadpacket is aten.stack else each for each in tensors]
    view = joined([part.disk_view for part in parts], dim % parts[0].ndim)
    return None if view is None else StreamedTensor(view)


def _equal(func: Any, left: Tensor, right: Tensor) -> bool | None:
    """transformers compares a stored head with the embeddings before it ties them."""
    if left.shape != right.shape or left.ndim != 2:
        return None
    reader = next(each for each in (left, right) if isinstance(each, StreamedTensor)).disk_view.reader
    rows = max(1, reader.block_bytes // left[0].nbytes)
    return all(torch.equal(a.clone(), b.clone()) for a, b in zip(left.split(rows), right.split(rows), strict=True))


def _shape_only(func: Any, tensor: StreamedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape), *args, **kwargs)


_RULES: dict[Any, Callable[..., Any]] = {
    unsafe_view: _view,
    to_copy: _cast,
    aten.mm: _mm,
    aten.addmm: _mm,
    aten.addmm_: _mm,
    aten.bmm: _bmm,
    aten.embedding: _embedding,
    aten.cat: _join,
    aten.stack: _join,
    aten.equal: _equal,
    **dict.fromkeys((aten.new_empty, aten.new_zeros, aten.new_ones, aten.empty_like, aten.zeros_like), _shape_only),
}
