"""TRL's distillation trainer computes the divergence from hidden states itself. This gives that instance our op."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost_fused_ops.ops.divergence import linear_divergence
from trainboost_fused_ops.ops.sweep import Head
from trainboost_kit.compat.trl_methods import replace_divergence, stock_divergence
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.patching.patches import LeaveStock, is_plain_tensor
from trainboost_kit.patching.probing import agree, close, probing, random_tensor

if TYPE_CHECKING:
    from transformers import Trainer


def patch_divergence(trainer: "Trainer", record: PatchRecord) -> None:
    stock = stock_divergence(trainer)
    try:
        if stock is None:
            raise LeaveStock("the trainer has a loss of its own")
        if isinstance(stock, _Divergence):
            stock.record = record
        else:
            _compare(stock, float(trainer.args.beta))
            replace_divergence(trainer, _Divergence(stock, record))
    except LeaveStock as reason:
        record.left["loss"] = str(reason)
    else:
        record.patched = ["loss"]


class _Divergence:
    """Stands in for TRL's autograd function."""

    def __init__(self, stock: Any, record: PatchRecord) -> None:
        self.stock, self.record = stock, record

    def apply(self, *args: Any) -> tuple[Tensor, Tensor]:
        call = _Call(*args)
        is_whole = _is_whole(call.weight) and _is_whole(call.teacher_weight)
        self.record.count(None if is_whole else "a head is quantised or sharded")
        return call.divergence() if is_whole else self.stock.apply(*args)


def _is_whole(weight: Tensor) -> bool:
    """DeepSpeed empties a parameter that it has sharded."""
    return (is_plain_tensor(weight) or isinstance(weight, DeferredTensor)) and weight.ndim == 2


class _Call(NamedTuple):
    """The arguments of TRL's autograd function."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    beta: float
    temperature: float
    scale: float
    softcap: float | None
    teacher_scale: float
    teacher_softcap: float | None

    def divergence(self) -> tuple[Tensor, Tensor]:
        head = Head(self.weight, self.bias, self.scale, self.softcap).at(self.temperature)
        teacher = Head(self.teacher_weight, self.teacher_bias, self.teacher_scale, self.teacher_softcap)
        return linear_divergence(self.hidden, head, self.teacher_hidden, teacher.at(self.temperature), self.beta)


def _compare(stock: Any, beta: float) -> None:
    with probing():
        student = random_tensor(5, 4), random_tensor(9, 4), random_tensor(9)
        teacher = torch.randn(5, 3), torch.randn(9, 3), torch.randn(9)
        call = _Call(*student, *teacher, beta, 0.7, 1.3, 4.0, 0.9, 3.0)
        is_same = agree(lambda: stock.apply(*call)[0], lambda: call.divergence()[0], student)
        if not (is_same and close(call.divergence()[1], stock.apply(*call)[1])):
            raise LeaveStock("the trainer computes another divergence than ours")
