"""What a plugin that places a model's weights says about its passes, so that another can size them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

_PLACEMENT = "_trainboost_placement"


class Placement(NamedTuple):
    shards: int = 1
    """The ranks among which the weights, gradients and optimizer state are sharded."""
    batches: int = 1
    """The most ranks whose tokens this rank runs in one call."""
    room: Callable[[], int] | None = None
    """Under a memory budget, gives the bytes that a call may allocate."""


def state_placement(model: nn.Module, placement: Placement) -> None:
    vars(model)[_PLACEMENT] = placement


def placement_of(model: nn.Module) -> Placement:
    return vars(model).get(_PLACEMENT, Placement())
