"""The block-sparse formulation (Gale et al., 2022) on stanford-stk. See ops/products.py for the signatures.

Each expert's rows are padded to whole blocks. With all the experts' weights side by side, the rows then meet only
their own expert in a block-diagonal matrix. Its layout is worked out on the host, so each product waits for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import stk
import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from trainboost_kit.kernels.tensors import dot_precision
from trainboost_moe.kernels import grouped
from trainboost_moe.operands import Epilogue, Groups

BLOCK = 128
MOST_ROWS = 32768 - BLOCK
"""stk's `sdd` is silently wrong from row 32,768 on under its own 16-bit indices, on current Triton."""
MOST_ELEMENTS = 2**31 - 1
"""stk's offsets have 32 bits."""


@dataclass
class _Piece:
    """As many blocks of rows as stk can take at once."""

    experts: slice
    owners: Tensor
    """Each block's expert, counted from the piece's first."""
    rows: slice
    places: Tensor
    """Where those sorted rows lie among the padded ones."""

    def padded(self, x: Tensor) -> Tensor:
        out = x.new_zeros(len(self.owners) * BLOCK, _round_up(x.shape[1]))
        out[self.places, : x.shape[1]] = x[self.rows]
        return out

    def diagonal(self, rows: Tensor) -> Any:
        """The sparse matrix that has these padded rows in their own expert's columns."""
        height, across = len(self.owners), rows.shape[1] // BLOCK
        count = torch.arange(max(height + 1, across), dtype=torch.int32, device=rows.device)
        # 32-bit indices, because the columns of all the experts soon number more than 32,768 too.
        indices = count[:height].repeat_interleave(across), (self.owners[:, None] * across + count[:across]).flatten()
        blocks = rows.view(height, BLOCK, across, BLOCK).transpose(1, 2).reshape(-1, BLOCK, BLOCK)
        shape = len(rows), (self.experts.stop - self.experts.start) * rows.shape[1]
        return stk.Matrix(shape, blocks, *indices, count[: height + 1] * across)


def product(x: Tensor, groups: Groups, weight: Tensor, epilogue: Epilogue) -> Tensor | tuple[Tensor, Tensor]:
    (order, offsets, top_k, flow), (bias, low_rank, factor, scales, gate) = groups, epilogue
    rows, width = groups.sorted_rows(x), weight.shape[1]
    out = x.new_empty(len(order), width)
    for piece in _pieces(offsets, *weight.shape[1:]):
        with _exact_products():
            out[piece.rows] = _multiply(piece, piece.padded(rows), weight[piece.experts])[piece.places, :width]
    if low_rank is not None and factor is not None:
        out += grouped.product(low_rank, groups._replace(flow="sorted"), factor, Epilogue())
    if bias is not None:
        out += bias.repeat_interleave(offsets.diff(), dim=0, output_size=len(out))
    if flow == "scatter":
        weighted = out if scales is None else out * scales[:, None]
        return weighted[order.argsort()].view(-1, top_k, width).sum(1).to(x.dtype)
    return out if gate is None else (out, gate.apply(out))


def weight_grad(x: Tensor, groups: Groups, out: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
    rows, (_, height, width) = groups.sorted_rows(x), out.shape
    out.zero_()
    for piece in _pieces(groups.offsets, height, width):
        with _exact_products():
            sums = stk.ops.dsd(piece.diagonal(piece.padded(other)).t(), piece.padded(rows))
        out[piece.experts].add_(sums.view(-1, _round_up(height), _round_up(width))[:, :height, :width], alpha=scale)
    return out


def _multiply(piece: _Piece, rows: Tensor, weight: Tensor) -> Tensor:
    """Picks `dsd` or `sdd` by the weights' memory layout, so that they needn't be copied."""
    if weight.stride(2) != 1:
        return stk.ops.dsd(piece.diagonal(rows), _stacked(weight.mT))
    width = _round_up(weight.shape[1])
    blocks = stk.ops.sdd(rows, _stacked(weight).t(), piece.diagonal(rows.new_empty(len(rows), width))).data
    return blocks.view(-1, width // BLOCK, BLOCK, BLOCK).transpose(1, 2).reshape(-1, width)


def _stacked(weight: Tensor) -> Tensor:
    _, height, width = weight.shape
    if height % BLOCK or width % BLOCK:
        weight = pad(weight, (0, -width % BLOCK, 0, -height % BLOCK))
    return weight.contiguous().flatten(0, 1)


def _pieces(offsets: Tensor, height: int, width: int) -> Iterator[_Piece]:
    blocks = [
        (expert, first, min(first + BLOCK, end))
        for expert, (start, end) in enumerate(pairwise(offsets.tolist()))
        for first in range(start, end, BLOCK)
    ]
    most_blocks = min(MOST_ROWS, MOST_ELEMENTS // _round_up(max(height, width))) // BLOCK
    most_experts = max(1, MOST_ELEMENTS // (_round_up(height) * _round_up(width)))
    while blocks:
        taken = [block for block in blocks[:most_blocks] if block[0] < blocks[0][0] + most_experts]
        del blocks[: len(taken)]
        owners, firsts, ends = zip(*taken, strict=True)
        filled = torch.arange(BLOCK) < (torch.tensor(ends) - torch.tensor(firsts))[:, None]
        places = filled.flatten().nonzero()[:, 0].to(offsets.device)
        yield _Piece(
            slice(owners[0], owners[-1] + 1), offsets.new_tensor(owners) - owners[0], slice(firsts[0], ends[-1]), places
        )


@contextmanager
def _exact_products() -> Iterator[None]:
    """stk leaves float32 to Triton's default, which is TF32."""
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = dot_precision()
        yield


def _round_up(length: int) -> int:
    return triton.cdiv(length, BLOCK) * BLOCK
