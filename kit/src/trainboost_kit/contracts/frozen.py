"""The contract between plugins that pack a linear layer's weight and those that fuse the layer with others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.compat.transformers import tie_by


class FrozenWeight(NamedTuple):
    """What a layer's `frozen_weight(rows)` method returns, if the layer computes just `linear(x, weight, self.bias)`.

    The method counts as a call of the layer. It returns None when the layer must be called instead.
    """

    tensors: Sequence[Tensor]
    """All that backward must keep."""
    decode: Callable[[Sequence[Tensor], torch.dtype], Tensor]
    """From those tensors, the dense `[outputs, inputs]` weight in that dtype, with any strides."""


def unpack_ends(model: Any, dtype: torch.dtype | None = None) -> None:
    """Make packed embeddings and a packed head dense, so that they can be resized, adapted or trained.

    Such a module has a `qweight`, a `compute_dtype`, and `to_dense(dtype)`.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = hasattr(head, "to_dense") and head.qweight is getattr(embedding, "qweight", None)
    if hasattr(head, "to_dense"):
        model.set_output_embeddings(head := head.to_dense(dtype or head.compute_dtype))
    if hasattr(embedding, "to_dense"):
        model.set_input_embeddings(embedding := embedding.to_dense(dtype or embedding.compute_dtype))
        tie_by(model, None)
    if is_tied:
        head.weight = embedding.weight
