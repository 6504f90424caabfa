"""What a quantised layer shows as its `weight`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from trainboost import UnsupportedModelError
from trainboost_kit.compat.torch import (
    disabled_torch_function,
    make_wrapper_subclass,
    schema_of,
    tree_map_only,
)
from trainboost_kit.kernels.tensors import IMPLEMENTATIONS, uses_int16

_FROZEN = (
    "A quantised weight can't be changed: rounding back to a few bits would erase a small update. "
    "To merge an adapter, run `trainboost merge`, or call `dequantize()` on the model first."
)


class DenseView(Tensor):
    """It has the dense weight's shape, dtype and device, and no memory. Reading its values dequantises them.

    So code that reads `weight`, as DoRA does, stays right. Writing is refused, because it would silently be lost.
    """

    _is_hf_initialized = True
    _read: Callable[[], Tensor]
    _packed: Callable[[], Any] | None

    def __new__(
        cls, read: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: Any, packed: Any = None
    ) -> Self:
        view: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._read, view._packed = read, packed
        return view

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._read, args[0].shape, args[0].dtype, args[0].device, args[0]._packed)
        if schema_of(func).is_mutable and any(
            isinstance(target, cls) for target in (args[0], (kwargs or {}).get("out"))
        ):
            raise UnsupportedModelError(_FROZEN)
        # Our own ops take a list of tensors first, and where they can, they multiply by the packed weight.
        name = schema_of(func).name
        if name in IMPLEMENTATIONS and all(view._is_multiplied_packed() for view in args[0] if isinstance(view, cls)):
            return IMPLEMENTATIONS[name](*args)
        args, kwargs = tree_map_only(cls, lambda view: view._read(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _is_multiplied_packed(self) -> bool:
        return self._packed is not None and uses_int16(self.dtype, self.device)

    @property
    def packed(self) -> Any:
        """A linear layer's `WeightFormat`, for products that can read that instead."""
        return self._packed and self._packed()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise UnsupportedModelError(_FROZEN)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UnsupportedModelError(_FROZEN)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({self._read()})"
