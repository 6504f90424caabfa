"""Matrix products on 16-bit integers, which x86 CPUs without bfloat16 multiply faster than float32.

For `sum over k of a[i, k] b[k, j]`:

1. Each term is balanced: `a[:, k]` is multiplied, and `b[k, :]` divided, by the mean size of `b[k, :]`. So an outlier
   costs the other terms precision only as far as it really dominates the result.
2. The terms are cut into blocks. In a block, each row of a and column of b is scaled to a norm just under 2^15.5, and
   rounded. By Cauchy-Schwarz, their product can't overflow 32 bits. Values are also held low enough for two to add
   up in 16 bits, as AVX2's inner loop needs.
3. The blocks' sums are scaled back and added in float32. A result that isn't finite is computed again in float32.

Unless the terms cancel, the error is about 2e-4 of a row's typical result, a tenth of what rounding that to bfloat16
adds. A row's result doesn't depend on the other rows, the threads or the instruction set.
"""

import os
from functools import cache

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Native
from trainboost_kit.kernels.native import NativeLibrary

DTYPES = frozenset({torch.float32, torch.bfloat16})
LIBRARY = NativeLibrary("trainboost_kit", "cpu_kernels", DTYPES)

_BLOCK, _LARGEST_NORM, _LARGEST_LEFT, _LARGEST_RIGHT = 640, 46300, 24570, 8190
_INSTRUCTION_SETS = {
    "avx512_vnni": ("avx512_f", "avx512_bw", "avx512_vnni"),
    "avx512": ("avx512_f", "avx512_bw"),
    "avx2_vnni": ("avx2", "fma3", "avx_vnni"),
    "avx2": ("avx2", "fma3"),
}


def instruction_sets() -> list[str]:
    """Those that this CPU has, from the fastest down."""
    features = torch.cpu.get_capabilities()
    return [name for name, needs in _INSTRUCTION_SETS.items() if all(map(features.get, needs))]


@cache
def instruction_set() -> str:
    """The one that runs, or "" for none. torch's own variable holds it back too."""
    limit = os.environ.get("ATEN_CPU_CAPABILITY") or "avx512"
    return next((name for name in instruction_sets() if limit in ("avx512", name)), "")


def is_available() -> bool:
    return bool(instruction_set()) and LIBRARY.problem is None


def address() -> int:
    """For a C parameter of type `Multiply*`: see native/product.h."""
    return LIBRARY.address_of(f"int16_{instruction_set()}")


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """`scale * left @ right + bias`, for matrices of `DTYPES` whose shapes fit. `out` may be `bias` itself."""
    shape = left.shape[0], right.shape[1]
    if bias is not None:
        bias = bias if bias.shape == shape else bias.expand(shape)
        bias = bias if bias.stride()[1] == 1 else bias.contiguous()
    if out is not None and (out.stride()[1] != 1 or out.stride()[0] < shape[1]):
        return out.copy_(PRODUCT(out.new_empty(shape), left, right, bias, scale))
    return PRODUCT(left.new_empty(shape) if out is None else out, left, right, bias, scale)


def native_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` by the C++ kernel, whichever back end is forced."""
    return _launch(left.new_empty(left.shape[0], right.shape[1]), left, right, None, 1.0)


def _reference(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    a, b = left.double(), right.double().t()  # in which integer sums are exact
    sizes = b.abs().mean(0).clamp(1e-30, 1e30)
    total = a.new_zeros(out.shape)
    for rows, columns in zip((a * sizes).split(_BLOCK, 1), (b / sizes).split(_BLOCK, 1), strict=True):
        total += _rounded(rows, _LARGEST_LEFT) @ _rounded(columns, _LARGEST_RIGHT).t()
    total = scale * total.where(total.isfinite(), a @ b.t())
    return out.copy_(total if bias is None else total + bias)


def _rounded(lines: Tensor, limit: int) -> Tensor:
    largest, norms = lines.abs().amax(1, keepdim=True), lines.norm(dim=1, keepdim=True)
    steps = torch.maximum(largest / limit, norms / _LARGEST_NORM).clamp_min(2**-126)
    return (lines / steps).round() * steps


def _launch(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    LIBRARY.call("dense_product", address(), out, *_as_stored(left), *_as_stored(right), bias, scale)
    return out


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A matrix with contiguous rows, and whether it is the transpose."""
    row_stride, column_stride = matrix.stride()
    if column_stride == 1:
        return matrix, False
    return (matrix.t(), True) if row_stride == 1 else (matrix.contiguous(), False)


PRODUCT = Kernel(_reference, Native(LIBRARY, _launch), rows={0: 0, 1: 0, 3: 0})
