"""The contract between a plugin that keeps activations within a budget, and the plugins whose ops make them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from trainboost_kit.host.memory import FUSED_HEAD_BYTES
from trainboost_kit.patching.threads import PerThread, in_this_thread

Tensors = tuple[Tensor, ...]

_BUDGET = "_trainboost_activation_budget"


class Memo(Protocol):
    def __call__(self, compute: Callable[[], Tensors]) -> Tensors:
        """The result of `compute`. A recomputation may get the one from the forward pass instead."""


class _RunningLayer:
    memo = PerThread[Memo | None](None)
    """Set if the layer will be recomputed."""


_LAYER = _RunningLayer()
_LOGIT_BYTES: dict[int, int] = {}  # for the whole process, since backward runs in other threads


def remembering(memo: Memo) -> AbstractContextManager[None]:
    return in_this_thread(_LAYER, "memo", memo)


def is_remembering() -> bool:
    return _LAYER.memo is not None


def remembered(compute: Callable[[], Tensors]) -> Tensors:
    """For a result that is costly to recompute, such as attention's. `compute` must draw no random numbers."""
    return compute() if (memo := _LAYER.memo) is None else memo(compute)


def limit_logits(owner: int, size: int | None) -> None:
    """Have fused heads hold at most `size` bytes of logits at a time, until this `owner` lifts its limit."""
    _LOGIT_BYTES.pop(owner, None)
    _LOGIT_BYTES.update({} if size is None else {owner: size})


def logit_bytes() -> int:
    return min([FUSED_HEAD_BYTES, *_LOGIT_BYTES.values()])


def state_budget(model: Any, size: int | None) -> None:
    """Records the model's activation budget in bytes. None means whatever memory is free."""
    vars(model)[_BUDGET] = vars(model.base_model)[_BUDGET] = size


def has_budget(model: nn.Module) -> bool:
    """`model` may also be a model's backbone."""
    return _BUDGET in vars(model)


def stated_budget(model: Any) -> int | None:
    """The most that this model's activations will hold in training, if a plugin has promised that."""
    return vars(model).get(_BUDGET)
