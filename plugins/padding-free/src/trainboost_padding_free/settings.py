"""A layer's options for attention."""

from typing import NamedTuple

from torch import Tensor


class Settings(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of an attention sink: one more key, with no value."""
    dropout: float = 0.0
    seed: Tensor | None = None
    """With dropout, one integer on the CPU, from which the backward pass draws the same masks again."""
    is_causal: bool = True
    """If not, a query sees all of its document's keys, which may be any number, and there is no window."""
    bias: Tensor | None = None
    """`[heads, queries, keys]`. Each document adds its top left corner to the scaled scores."""
