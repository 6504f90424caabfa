"""The contract between plugins that store frozen weights and those that multiply by them.

A packed linear layer that computes just `linear(x, weight, self.bias)` has a method `weight_format(rows)`. It returns
the layer's `WeightFormat`, and counts as a call of the layer; or it returns None, and the layer must be called instead.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainboost_kit.compat.transformers import tie_by
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, cast, is_emulated, matmul


class WeightFormat:
    """A frozen weight W, however it is stored. Its methods record no gradient, and compute in the dtype of `x`.

    An op may replay the calls that they made instead of running them. So they depend only on its fields, and reach
    any other library through a `Kernel`.
    A format also derives from a NamedTuple of its tensors and settings, so that it can be an argument of an op.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        raise NotImplementedError

    @property
    def tensors(self) -> list[Tensor]:
        fields: Any = self
        return [field for field in fields if isinstance(field, Tensor)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """W as a dense matrix, with any strides."""
        raise NotImplementedError

    def operand(self, dtype: torch.dtype) -> Tensor:
        """W as `matmul` takes it, for a product in `dtype`."""
        return self.dequantize(dtype)

    def matmul_t(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x W^T + bias` for a matrix `x`, which is the layer's forward. It is written to `out`, if given."""
        return matmul(x, self.operand(x.dtype).t(), bias, out)

    def matmul(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """`x W` for a matrix `x`, which is the layer's backward. It is added to `add_to` in place, if given."""
        return matmul(x, self.operand(x.dtype), add_to, add_to)


class _DenseFields(NamedTuple):
    weight: Tensor


class DenseWeight(_DenseFields, WeightFormat):
    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return cast(self.weight, dtype)

    def operand(self, dtype: torch.dtype) -> Tensor:
        """A CPU that emulates `dtype` reads float32 as it is."""
        weight = self.weight
        is_ready = weight.dtype == torch.float32 and type(weight) in PLAIN_TENSORS and is_emulated(dtype, weight.device)
        return weight if is_ready else cast(weight, dtype)


class WeightStack(Protocol):
    """One frozen weight of each of a mixture's experts. It is a NamedTuple too, and holds `WeightFormat`s."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs."""

    def dequantize(self, dtype: torch.dtype, experts: slice = slice(None), offsets: Tensor | None = None) -> Tensor:
        """Those experts' dense weights, with any strides. With `offsets`, a GPU decodes them all in one launch.

        The one at place i has no tokens, and may be left unwritten, if `offsets[i] == offsets[i + 1]`.
        """

    def matmul_t(self, x: Tensor, expert: int) -> Tensor:
        """As a `WeightFormat`'s, by that expert's weight."""

    def matmul(self, x: Tensor, expert: int) -> Tensor: ...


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
