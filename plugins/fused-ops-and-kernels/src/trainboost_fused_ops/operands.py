"""Arguments that the ops hand to their launchers whole."""

from typing import NamedTuple

from torch import Tensor

from trainboost_kit.contracts.recurrent import Segments


class Recurrence(NamedTuple):
    """The inputs of a scan. See ops/scan.py."""

    query: Tensor
    """`[tokens, key heads, width]`, like `key`. Several heads may share each."""
    key: Tensor
    value: Tensor
    """`[tokens, heads, width]`. `g` and `beta` have a number for each of its vectors."""
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    """`[segments.initial, heads, key width, value width]`. One that needs a gradient must start one document."""
    segments: Segments
    is_delta: bool
