"""The arguments that every back end of the grouped products takes, beside the matrices."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

Flow = Literal["gather", "sorted", "scatter"]
"""From tokens to sorted rows; from sorted rows to sorted rows; or from sorted rows to each token's sum."""


class Groups(NamedTuple):
    """Which rows each expert takes. Sorted row i belongs to slot `order[i]`; ops/routing.py defines slots."""

    order: Tensor
    offsets: Tensor
    top_k: int
    flow: Flow

    def sorted_rows(self, x: Tensor, span: slice = slice(None)) -> Tensor:
        """That span of a product's input, sorted by expert."""
        return x.index_select(0, self.order[span] // self.top_k) if self.flow == "gather" else x[span]


class Epilogue(NamedTuple):
    """What is fused into a product. Expert e's rows are `x weight[e]^T + bias[e] + low_rank factor[e]^T`."""

    bias: Tensor | None = None
    low_rank: Tensor | None = None
    """The sorted rows times one of LoRA's factors."""
    factor: Tensor | None = None
    """LoRA's other factor, as `[experts, outputs, rank]`."""
    scales: Tensor | None = None
    """The router's weight for each sorted row of a scatter."""
    gate: Any = None
    """With a `Gate`, the product returns its result both before and after the gate."""
