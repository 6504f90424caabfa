"""RoPE is a module-level function, so each attention layer runs its own forward with that one name bound to ours."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost.kit.patching import LeaveStock, Patch, is_plain_tensor
from trainboost.kit.probing import agree, probing, random_tensor, stand_in
from trainboost.kit.rebinding import global_used_by, rebind
from trainboost_fused_ops.ops.rope import misfit, rope

_NAME = "apply_rotary_pos_emb"


class RopePatch(Patch):
    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        return global_used_by(type(module).forward, _NAME) is not None

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        with probing():
            stock = self._stock_rotation
            if isinstance(stock, nn.Module):  # transformers' wrapper, which may hold a hub kernel for GPUs only
                stock = stand_in(stock)
            if not _matches(stock, rotated=8):
                raise LeaveStock("its rotation is not the half-split one")
            self._may_be_partial = False
            with suppress(RuntimeError):  # most families' own function can't take a narrower table
                self._may_be_partial = _matches(stock, rotated=4)
            self._forward = rebind(type(module).forward, _NAME, self._rotate)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The decision and the count wait until the layer reaches the rotation.
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        if self._forward is None:
            self._forward = rebind(type(self.module).forward, _NAME, self._rotate)
        return self._forward(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_forward": None}  # a rebound function can't be pickled

    @property
    def _stock_rotation(self) -> Callable[..., tuple[Tensor, Tensor]]:
        return global_used_by(type(self.module).forward, _NAME)

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        if kwargs or len(args) != 4 or not all(map(is_plain_tensor, args)):
            return "the rotation has arguments that the patch doesn't know"
        query, key, cos, sin = args
        if not (self._may_be_partial or query.shape[-1] == key.shape[-1] == cos.shape[-1]):
            return "the table is narrower than a head"
        return misfit(query, cos, sin) or misfit(key, cos, sin)

    def _rotate(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if reason := self.objection(*args, **kwargs):
            self.record.fallbacks[reason] += 1
            return self._stock_rotation(*args, **kwargs)
        self.record.calls += 1
        return _rotate_both(*args)


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rope(query, cos, sin), rope(key, cos, sin)


def _matches(stock: Callable[..., tuple[Tensor, Tensor]], rotated: int) -> bool:
    query, key = random_tensor(2, 4, 3, 8), random_tensor(2, 2, 3, 8)
    args = query, key, *random_tensor(2, 2, 3, rotated).detach()
    return agree(lambda: torch.cat(stock(*args), 1), lambda: torch.cat(_rotate_both(*args), 1), [query, key])
