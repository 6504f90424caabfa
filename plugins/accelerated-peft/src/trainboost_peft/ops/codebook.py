"""bitsandbytes' 4-bit layout. NF4 and FP4 differ only in their 16 code values. With i counting weights row by row:

    weight[i] = code[qweight[i]] * scale[i // block_size]

Each byte of `qweight` holds two weights, the earlier in its high half. `absmax` is the scale itself, or under double
quantisation a byte:

    scale[b] = nested_code[absmax[b]] * nested_absmax[b // nested_size] + offset
"""

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul
from trainboost_peft import native

BLOCK_SIZES = tuple(2**power for power in range(5, 13))


def _dequantize(
    out: Tensor, block_size: int, nested_size: int, qweight: Tensor, code: Tensor, absmax: Tensor, *nested: Tensor
) -> Tensor:
    count = out.numel()
    if nested:
        nested_code, nested_absmax, offset = nested
        absmax = nested_code[absmax.int()] * nested_absmax.repeat_interleave(nested_size)[: len(absmax)] + offset
    pairs = qweight[: (count + 1) // 2]
    indices = torch.stack((pairs >> 4, pairs & 15), dim=1).flatten()[:count]
    scales = absmax[: -(-count // block_size)].repeat_interleave(block_size)[:count]
    return out.copy_(code[indices.int()].mul_(scales).view(out.shape))


def _multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    return matmul(x, DEQUANTIZE.reference(x.new_empty(width, x.shape[1]), *layer).t())


# Fills `out [outputs, inputs]` with the first rows of the weight.
DEQUANTIZE: Kernel[..., Tensor] = Kernel(
    _dequantize,
    rows={0: 0},
    triton="trainboost_peft.kernels.codebook:dequantize",
    native=(native.LIBRARY, native.codebook_dequantize),
)
# x weight^T for a few rows, each a whole number of blocks wide. The fast twins never write the dense weight out.
MULTIPLY: Kernel[..., Tensor] = Kernel(
    _multiply,
    rows={0: 0},
    triton="trainboost_peft.kernels.codebook:multiply",
    native=(native.LIBRARY, native.codebook_multiply),
    multiplies=True,
)
