"""A linear layer and an embedding on ggml's blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from trainboost_peft.ops.blocks import BLOCK_TYPES, BlockWeight
from trainboost_peft.ops.linear import packed_embedding
from trainboost_peft.patches.dense_view import DenseView
from trainboost_peft.patches.layer import QuantizedLinear, QuantizedModule


class BlockLinear(QuantizedLinear):
    """`kind` is one of `BLOCK_TYPES`."""

    def __init__(self, source: Any, dtype: torch.dtype, kind: str, qweight: Tensor, runs: Tensor | None = None) -> None:
        super().__init__(source, dtype, {"qweight": qweight} | ({} if runs is None else {"runs": runs}))
        self.kind = kind
        _check(kind, qweight, self.out_features, self.in_features)

    def packed(self, whole: bool = False) -> BlockWeight:
        runs = self.checked("runs") if "runs" in self._parameters else None
        return BlockWeight(self.out_features, self.in_features, self.checked("qweight"), runs, *BLOCK_TYPES[self.kind])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kind={self.kind}"


class BlockEmbedding(QuantizedModule, nn.Embedding):
    """Takes the place of `source`, which may scale its rows as Gemma's does. Only the rows in use are decoded."""

    def __init__(self, source: Any, dtype: torch.dtype, kind: str, qweight: Tensor) -> None:
        nn.Module.__init__(self)
        # Through `vars`, so that the stock module doesn't become a child.
        vars(self).update({key: getattr(source, key) for key in nn.Embedding.__constants__}, stock=source)
        self.kind, self.compute_dtype, self.qweight = kind, dtype, nn.Parameter(qweight, requires_grad=False)
        _check(kind, qweight, self.num_embeddings, self.embedding_dim)
        self.scalar_embed_scale = getattr(source, "scalar_embed_scale", None)
        self.register_buffer("embed_scale", getattr(source, "embed_scale", None), persistent=False)

    def packed(self) -> BlockWeight:
        _check(self.kind, self.qweight, self.num_embeddings, self.embedding_dim)
        return BlockWeight(self.num_embeddings, self.embedding_dim, self.qweight, None, *BLOCK_TYPES[self.kind])

    def forward(self, indices: Tensor) -> Tensor:
        rows = packed_embedding(indices, self.packed(), self.compute_dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(rows.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, dtype = (self.num_embeddings, self.embedding_dim), self.compute_dtype
        return DenseView(lambda: self.packed().dequantize(dtype), shape, dtype, self.qweight.device)

    def to_dense(self, dtype: torch.dtype) -> nn.Module:
        """The stock module, frozen, with these weights."""
        dense = vars(self)["stock"]
        vars(dense).pop("weight", None)
        dense.weight = nn.Parameter(self.packed().dequantize(dtype), requires_grad=False)
        return dense.to(self.qweight.device).train(self.training)


def _check(kind: str, qweight: Tensor, outputs: int, inputs: int) -> None:
    """The kernels would read past the end of a smaller tensor."""
    _, weights, size = BLOCK_TYPES[kind]
    if inputs % weights or qweight.dtype != torch.uint8 or qweight.shape != (outputs, inputs // weights * size):
        raise ValueError(f"{qweight.dtype}{[*qweight.shape]} is not a {outputs} x {inputs} weight in {kind}.")
