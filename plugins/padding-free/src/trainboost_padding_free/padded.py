"""A flat tensor that looks padded, for an attention module, whose code reads the batch's shape."""

from typing import Any

from torch import Tensor, is_grad_enabled

from trainboost_kit.compat.torch import disabled_torch_function, make_wrapper_subclass, tree_map_only
from trainboost_padding_free.layout import Layout

_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device"}


class Padded(Tensor):
    """Stands for `layout.restore(flat)`, and stays flat while heads are split and joined.

    Any other function gets the restored tensor in its place.
    """

    flat: Tensor
    plan: Layout
    is_transposed: bool
    """Whether its shape is `[batch, heads, length, width]`. `flat` has the tokens before the heads either way."""
    restored: Tensor | None

    @staticmethod
    def __new__(cls, flat: Tensor, layout: Layout, is_transposed: bool = False) -> "Padded":
        shape = [*layout.shape, *flat.shape[2:]]
        if is_transposed:
            shape[1], shape[2] = shape[2], shape[1]
        tensor: Padded = make_wrapper_subclass(cls, shape, dtype=flat.dtype, device=flat.device)
        tensor.flat, tensor.plan, tensor.is_transposed, tensor.restored = flat, layout, is_transposed, None
        return tensor

    def value(self) -> Tensor:
        if self.restored is None:
            if self.flat.requires_grad and not is_grad_enabled():  # as in an autograd function, which would lose it
                raise RuntimeError("This attention can't run unpadded. Remove the section 'padding_free'.")
            restored = self.plan.restore(self.flat)
            self.restored = restored.transpose(1, 2) if self.is_transposed else restored
        return self.restored

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and is_flat(tensor := args[0]) and not kwargs:
            sizes = args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
            if name in _METADATA:
                return disabled_torch_function(func, types, args, {})
            if name == "contiguous":
                return tensor
            if name == "transpose" and sizes == (1, 2):
                return Padded(tensor.flat, tensor.plan, not tensor.is_transposed)
            if name in ("view", "reshape") and not tensor.is_transposed and tuple(sizes[:2]) == tensor.plan.shape:
                return Padded(tensor.flat.reshape(*tensor.flat.shape[:2], *sizes[2:]), tensor.plan)
        args, kwargs = tree_map_only(Padded, Padded.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__: Any = __torch_function__


def is_flat(tensor: Any) -> bool:
    """Once it has been restored, it may have been changed in place."""
    return type(tensor) is Padded and tensor.restored is None


def flatten(tensor: Any, layout: Layout) -> Tensor:
    """`layout.flatten`, with no copy if the tensor is flat already."""
    is_ready = is_flat(tensor) and tensor.plan is layout and not tensor.is_transposed
    return tensor.flat if is_ready else layout.flatten(tensor)
