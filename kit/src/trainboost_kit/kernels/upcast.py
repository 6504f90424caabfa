"""Float32 inference on weights that stay in their 16 bits, which takes half the memory and half the time to read."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from trainboost_kit.compat.torch import disabled_torch_function, make_wrapper_subclass, tree_map_only
from trainboost_kit.kernels import few_rows
from trainboost_kit.kernels.tensors import matmul

aten = torch.ops.aten

_MOST_ROWS = 256  # with more, BLAS makes up for a float32 copy of the weight


class Upcast(Tensor):
    """A float32 matrix whose values are stored in 16 bits. Linear layers and lookups read them as they are.

    Any other op widens them for good, so whatever code reads or writes the weight stays right.
    """

    _shared: list[Tensor]
    """Holds the values, for this tensor and its views."""
    _is_transposed: bool

    def __new__(cls, shared: list[Tensor], is_transposed: bool = False) -> Self:
        layout = shared[0].t() if is_transposed else shared[0]
        with torch.inference_mode(False):  # a view of an ordinary tensor is ordinary in any mode
            tensor: Any = make_wrapper_subclass(cls, layout.shape, layout.stride(), dtype=torch.float32, device="cpu")
        tensor._shared, tensor._is_transposed = shared, is_transposed
        return tensor

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, last = args[0], args[-1]
        if func in (aten.detach.default, aten.alias.default, aten.t.default):
            return cls(first._shared, first._is_transposed != (func is aten.t.default))
        if func in (aten.linear.default, aten.matmul.default):  # which arrive whole in inference mode
            return func.decompose(*args, **(kwargs or {}))
        if func is aten.embedding.default:
            return func(stored(first), *args[1:]).float()
        is_product = func in (aten.mm.default, aten.addmm.default) and not kwargs and args[-2].dtype == torch.float32
        if is_product and isinstance(last, cls) and last._is_transposed:
            return _linear(args[-2], last._shared[0], first if func is aten.addmm.default else None)
        args, kwargs = tree_map_only(cls, cls._widen, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _widen(self) -> Tensor:
        self._shared[0] = self._shared[0].float()
        return stored(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As an adapter that rewrites its base does, or a resized vocabulary."""
        other = value if isinstance(value, Upcast) else Upcast([value.detach()])
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._shared, self._is_transposed = other._shared, other._is_transposed

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = stored(self).to(torch.float32, copy=True)
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


def upcast(tensor: Tensor) -> Tensor:
    """A 16-bit matrix on a CPU as float32, with no copy. Any other tensor stays as it is."""
    is_narrow = tensor.dtype in (torch.bfloat16, torch.float16) and tensor.ndim == 2 and tensor.is_cpu
    return Upcast([tensor.detach()]) if is_narrow else tensor


def upcastable(model: nn.Module) -> dict[str, Tensor]:
    """The weights, by name, that an `Upcast` would keep narrow."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding)}
    return {f"{name}.weight": each.weight for name, each in layers.items()}


def stored(weight: Any) -> Any:
    """The values behind an `Upcast`. Anything else stays as it is."""
    if type(weight) is not Upcast:
        return weight
    return weight._shared[0].t() if weight._is_transposed else weight._shared[0]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outs = few_rows.has_few_rows(x, _MOST_ROWS) and few_rows.multiply(x, [few_rows.Layer(weight, bias)])
    return outs[0] if outs else matmul(x, weight.t(), bias)
