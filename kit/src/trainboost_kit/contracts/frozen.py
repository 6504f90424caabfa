"""The contract between plugins that pack a linear layer's weight and those that fuse the layer with others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class FrozenWeight(NamedTuple):
    """What a layer's `frozen_weight(rows)` method returns, if the layer computes just `linear(x, weight, self.bias)`.

    The method counts as a call of the layer. It returns None when the layer must be called instead.
    """

    tensors: Sequence[Tensor]
    """All that backward must keep."""
    decode: Callable[[Sequence[Tensor], torch.dtype], Tensor]
    """From those tensors, the dense `[outputs, inputs]` weight in that dtype, with any strides."""
