"""A linear layer and an embedding on ggml's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainboost_peft.ops.blocks import KINDS
from trainboost_peft.ops.linear import Packed, dequantize, look_up
from trainboost_peft.patches.dense_view import DenseView
from trainboost_peft.patches.layer import QuantizedLinear


class BlockLinear(QuantizedLinear):
    """`kind` is one of `KINDS`."""

    def __init__(self, source: Any, dtype: torch.dtype, kind: str, qweight: Tensor, runs: Tensor | None = None) -> None:
        super().__init__(source, dtype, {"qweight": qweight} | ({} if runs is None else {"runs": runs}))
        self.kind, self._settings = kind, [*KINDS[kind]]
        _check(kind, qweight, self.out_features, self.in_features)

    def packed(self, whole: bool = False) -> Packed:
        return Packed("blocks", self.out_features, self.in_features, self._settings, [*map(self.checked, self._sizes)])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


class BlockEmbedding(nn.Embedding):
    """Takes the place of `source`, which may scale its rows as Gemma's does. Only the rows in use are decoded."""

    _is_hf_initialized = True

    def __init__(self, source: Any, dtype: torch.dtype, kind: str, qweight: Tensor) -> None:
        nn.Module.__init__(self)
        # Through `vars`, so that the stock module doesn't become a child.
        vars(self).update({key: getattr(source, key) for key in nn.Embedding.__constants__}, stock=source)
        self.kind, self.compute_dtype, self.qweight = kind, dtype, nn.Parameter(qweight, requires_grad=False)
        _check(kind, qweight, self.num_embeddings, self.embedding_dim)
        self.register_buffer("embed_scale", getattr(source, "embed_scale", None), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        rows = look_up(self._checked(), indices, self.embedding_dim, [*KINDS[self.kind]], self.compute_dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(rows.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = self.num_embeddings, self.embedding_dim
        return DenseView(partial(self._dense, self.compute_dtype), shape, self.compute_dtype, self.qweight.device)

    def to_dense(self, dtype: torch.dtype) -> nn.Module:
        """The stock module, frozen, with these weights."""
        dense = vars(self)["stock"]
        vars(dense).pop("weight", None)
        dense.weight = nn.Parameter(self._dense(dtype), requires_grad=False)
        return dense.to(self.qweight.device).train(self.training)

    def _checked(self) -> Tensor:
        _check(self.kind, self.qweight, self.num_embeddings, self.embedding_dim)
        return self.qweight

    def _dense(self, dtype: torch.dtype) -> Tensor:
        shape = self.num_embeddings, self.embedding_dim
        return dequantize(Packed("blocks", *shape, [*KINDS[self.kind]], [self._checked()]), dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.qweight.device)).dtype
        return super()._apply(fn, recurse)


def _check(kind: str, qweight: Tensor, outputs: int, inputs: int) -> None:
    """The kernels would read past the end of a smaller tensor."""
    _, weights, size = KINDS[kind]
    if inputs % weights or qweight.dtype != torch.uint8 or qweight.shape != (outputs, inputs // weights * size):
        raise ValueError(f"{qweight.dtype}{[*qweight.shape]} is not a {outputs} x {inputs} weight in {kind}.")
