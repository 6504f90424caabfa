"""Distillation's trainer takes the divergence from hidden states itself, so its instance is given ours."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost_fused_ops.ops.divergence import Head, linear_divergence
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
        # DeepSpeed empties a parameter that it has sharded.
        is_whole = all(
            (is_plain_tensor(each) or isinstance(each, DeferredTensor)) and each.ndim == 2 for each in args[1:5:3]
        )
        self.record.count(None if is_whole else "a head is quantised or sharded")
        return _divergence(*args) if is_whole else self.stock.apply(*args)


def _divergence(*args: Any) -> tuple[Tensor, Tensor]:
    beta, temperature = args[6:8]
    transforms = [None if each is None else each / temperature for each in args[8:]]
    return linear_divergence(Head(*args[:3], *transforms[:2]), Head(*args[3:6], *transforms[2:]), beta)


def _compare(stock: Any, beta: float) -> None:
    with probing():
        student = [random_tensor(5, 4), random_tensor(9, 4), random_tensor(9)]
        teacher = [torch.randn(shape) for shape in ((5, 3), (9, 3), (9,))]
        args = *student, *teacher, beta, 0.7, 1.3, 4.0, 0.9, 3.0
        is_same = agree(lambda: stock.apply(*args)[0], lambda: _divergence(*args)[0], student)
        if not (is_same and close(_divergence(*args)[1], stock.apply(*args)[1])):
            raise LeaveStock("the trainer's divergence is another")
