"""RoPE is a module-level function, so each attention layer runs its own forward with that one name bound to ours."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops.rope import misfit, rope_pair
from trainboost_fused_ops.patches.lora import SharedInput
from trainboost_kit.patching.patches import LeaveStock, Patch, is_plain_tensor
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in
from trainboost_kit.patching.rebinding import global_used_by, rebind

_NAME = "apply_rotary_pos_emb"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class RopePatch(Patch):
    replaces = True

    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        return global_used_by(type(module).forward, _NAME) is not None

    @property
    def record(self) -> PatchRecord:
        return self._rotation.record

    @record.setter
    def record(self, record: PatchRecord) -> None:
        self._rotation = _rotation_for(type(self.module), record)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The decision and the count wait until the layer reaches the rotation.
        if torch.compiler.is_compiling():
            return self._rotation.traceable_forward(self.module, *args, **kwargs)
        with SharedInput([self.module._modules.get(name) for name in _PROJECTIONS]):
            return self._rotation.forward(self.module, *args, **kwargs)


class _Rotation:
    """Serves all of a model's attention layers of one class, so that torch.compile sees the same code in each."""

    def __init__(self, kind: type[nn.Module], record: PatchRecord) -> None:
        self._kind, self.record = kind, record
        self._stock = stock = global_used_by(kind.forward, _NAME)
        with probing():
            if isinstance(stock, nn.Module):  # transformers' wrapper, which may hold a hub kernel for GPUs only
                stock = stand_in(stock)
            if not _matches(stock, rotated=8):
                raise LeaveStock("its rotation is not the half-split one")
            self._may_be_partial = _matches(stock, rotated=4)
            self.forward = rebind(kind.forward, _NAME, self._rotate)
            self.traceable_forward = rebind(kind.forward, _NAME, self._rotate, traceable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rotation_for, (self._kind, self.record)  # a rebound function can't be pickled

    def _objection(self, *args: Any, **kwargs: Any) -> str | None:
        if kwargs or len(args) != 4 or not all(map(is_plain_tensor, args)):
            return "the rotation has arguments that the patch doesn't know"
        query, key, cos, sin = args
        if not (self._may_be_partial or query.shape[-1] == key.shape[-1] == cos.shape[-1]):
            return "the table is narrower than a head"
        return misfit(query, cos, sin) or misfit(key, cos, sin)

    def _rotate(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        reason = self._objection(*args, **kwargs)
        self.record.count(reason)
        return self._stock(*args, **kwargs) if reason else rope_pair(*args)


_ROTATIONS: WeakValueDictionary[tuple[type, int], _Rotation] = WeakValueDictionary()


def _rotation_for(kind: type[nn.Module], record: PatchRecord) -> _Rotation:
    rotation = _ROTATIONS.get((kind, id(record)))
    if rotation is None:
        rotation = _ROTATIONS[kind, id(record)] = _Rotation(kind, record)
    return rotation


def _matches(stock: Callable[..., tuple[Tensor, Tensor]], rotated: int) -> bool:
    query, key = random_tensor(2, 4, 3, 8), random_tensor(2, 2, 3, 8)
    args = query, key, *random_tensor(2, 2, 3, rotated).detach()
    with suppress(RuntimeError):  # most families' own function takes a table of only one width
        return agree(lambda: torch.cat(stock(*args), 1), lambda: torch.cat(rope_pair(*args), 1), [query, key])
    return False
