"""A layer's options for attention."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Settings:
    scale: float
    window: int | None = None
    """A query sees this many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key that has no value."""
    dropout: float = 0.0
    seed: int = 0
    """Of the dropout in compiled code, whose backward pass must draw the same masks again."""
