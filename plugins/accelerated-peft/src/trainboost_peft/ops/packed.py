"""What the packed weight formats share: three kernels, and the choice between them."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from trainboost_kit.contracts.frozen import WeightFormat
from trainboost_kit.kernels import few_rows, int16
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, cast, matmul, unit_stride, uses_int16
from trainboost_peft import native

FEW_ROWS = 16
"""Up to this many rows, decoding is most of the work, so a kernel multiplies as it decodes. A CPU takes more."""


class PackedWeight(WeightFormat):
    """Its fields are its two sizes, its tensors, and then its settings. The kernels trust the tensors' shapes."""

    name: ClassVar[str]
    """Picks its Triton decoder in kernels/packed.py. Its C functions begin with it, and take its fields in order."""
    is_input_major: ClassVar[bool] = False
    """Whether it decodes to `[inputs, outputs]` in memory."""

    out_features: int
    in_features: int
    qweight: Tensor

    def decode(self, out: Tensor) -> Tensor:
        """The reference. Fills `out` with the first rows of the weight, or of its transpose if `is_input_major`."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def tensors(self: Any) -> list[Tensor]:
        return [field for field in self if field is not None and type(field) is not int]  # quicker than `isinstance`

    @property
    def has_multiply_kernel(self) -> bool:
        return True

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return cast(self._dequantize_for(dtype), dtype)

    def matmul_t(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        require_features(x, self.in_features)
        device = describe(x.device)
        most = few_rows.MOST_ROWS if device.is_cpu else FEW_ROWS
        # Where Triton has no tensor cores, its decoding and cuBLAS's product serve few rows too.
        if x.shape[0] > most or not self.has_multiply_kernel or device.is_before_ampere:
            return self._product(x, bias, out, transposes=True)
        rows, bias = (_widened(x), _widened(bias)) if device.is_cpu else (x, bias)
        dtype = rows.dtype if out is None else torch.promote_types(rows.dtype, out.dtype)
        product = MULTIPLY(unit_stride(rows), self._for_kernels(), bias if bias is None else bias.contiguous(), dtype)
        return cast(product, x.dtype) if out is None else out.copy_(product)

    def matmul(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        require_features(x, self.out_features)
        return self._product(x, add_to, add_to, transposes=False)

    def select(self: Any, index: int | slice) -> "PackedWeight":
        """Indexes each tensor. In a stack, that picks experts."""
        return self._make([field[index] if isinstance(field, Tensor) else field for field in self])

    def _product(self, x: Tensor, addend: Tensor | None, out: Tensor | None, transposes: bool) -> Tensor:
        if not (uses_int16(x.dtype, x.device) and all(map(_is_readable, (x, addend, out)))):
            return matmul(x, self._dequantize_for(x.dtype, transposes), addend, out)
        out = x.new_empty(len(x), self.shape[0 if transposes else 1]) if out is None else out
        return INT16_PRODUCT(out, x, self._for_kernels(), None if addend is None else addend.expand_as(out), transposes)

    def _dequantize_for(self, dtype: torch.dtype, transposed: bool = False) -> Tensor:
        """W or its transpose. It is in `dtype`, or in float32 where the CPU kernels can't write that."""
        if dtype == torch.float16 and describe(self.qweight.device).is_cpu:
            dtype = torch.float32
        out = self.qweight.new_empty(*self.shape[:: -1 if self.is_input_major else 1], dtype=dtype)
        DEQUANTIZE(out, self._for_kernels())
        return out if transposed == self.is_input_major else out.t()

    def _for_kernels(self: Any) -> "PackedWeight":
        """`contiguous` also reads a streamed tensor from disk."""
        return self._make([each if each is None or type(each) is int else each.contiguous() for each in self])


def require_features(x: Tensor, count: int) -> None:
    """The kernels would read past the end of a narrower input, or of the weight."""
    if x.shape[-1] != count:
        raise ValueError(f"The layer takes {count} features, not {x.shape[-1]}.")


def _is_readable(rows: Tensor | None) -> bool:
    """Whether the int16 product takes it as it is."""
    return rows is None or (type(rows) in PLAIN_TENSORS and rows.dtype in int16.DTYPES and rows.stride()[-1] == 1)


def _widened(tensor: Any) -> Any:
    """The CPU kernels compute in float32 or bfloat16."""
    return tensor.float() if tensor is not None and tensor.dtype == torch.float16 else tensor


def reference_weight(weight: PackedWeight, like: Tensor) -> Tensor:
    if weight.is_input_major:
        return weight.decode(like.new_empty(weight.shape[::-1])).t()
    return weight.decode(like.new_empty(weight.shape))


def _dequantize(out: Tensor, weight: PackedWeight) -> Tensor:
    return weight.decode(out)


def _multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x W^T + bias` for a few rows. The faster back ends never write the dense weight out."""
    x = cast(x, dtype)
    return matmul(x, reference_weight(weight, x).t(), bias)


def _int16_product(out: Tensor, x: Tensor, weight: PackedWeight, addend: Tensor | None, transposes: bool) -> Tensor:
    """`x W + addend`, or with W's transpose. The C++ decodes each tile as the kit's kernel asks for it."""
    dense = reference_weight(weight, x.new_empty(0, dtype=torch.float32))
    return matmul(x, dense.t() if transposes else dense, addend, out)


def _shrink_scales(x: Tensor, weight: PackedWeight, *others: Any) -> None:
    """For the first-use check. FP8's values reach 448, so with scales near 1 their sums would overflow float16."""
    if hasattr(weight, "scales"):
        weight.scales.mul_(2**-8)


DEQUANTIZE = Kernel(
    _dequantize,
    Triton("trainboost_peft.kernels.packed:dequantize"),
    Native(native.LIBRARY, native.dequantize),
    rows={0: 0},
)
MULTIPLY = Kernel(
    _multiply,
    Triton("trainboost_peft.kernels.packed:multiply"),
    Native(native.LIBRARY, native.multiply),
    rows={0: 0},
    prepare_check_inputs=_shrink_scales,
)
INT16_PRODUCT = Kernel(_int16_product, Native(native.LIBRARY, native.int16_product), rows={0: 0, 1: 0, 3: 0})
