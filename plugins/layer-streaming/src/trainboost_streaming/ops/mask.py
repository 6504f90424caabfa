"""Eager attention's float mask, stored as booleans.

Our attention converts a block of it at a time. Some models add to the mask or concatenate it first, and any such op
gets the whole float mask that stock would have made.
"""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from trainboost_kit.compat.torch import disabled_torch_function, make_wrapper_subclass, tree_map_only


class CompactMask(Tensor):
    conversions: ClassVar[int] = 0
    """How many masks have been converted to floats whole."""
    held: Tensor
    """True where a query may see a key, or the floats once an op has needed them."""

    def __new__(cls, allowed: Tensor, dtype: torch.dtype) -> Self:
        with torch.inference_mode(False):
            mask: Any = make_wrapper_subclass(cls, allowed.shape, dtype=dtype, device=allowed.device)
        mask.held = allowed
        return mask

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def convert(mask: CompactMask) -> Tensor:
            if mask.held.dtype == torch.bool:
                mask.held = as_floats(mask.held, mask.dtype)
                cls.conversions += 1
            return mask.held

        args, kwargs = tree_map_only(cls, convert, (args, kwargs or {}))
        return func(*args, **kwargs)


def as_floats(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(allowed, allowed.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
