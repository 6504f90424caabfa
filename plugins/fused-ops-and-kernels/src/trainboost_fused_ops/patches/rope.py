"""RoPE is a module-level function, so each attention layer runs its own forward with that one name bound to ours.

The same patch lets the layer's query, key and value projections run as one op.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from trainboost import PatchRecord
from trainboost_fused_ops.patches.rope_forms import Form, find_form
from trainboost_fused_ops.patches.together import Together, plan_together, share_input
from trainboost_kit.compat.rebinding import global_used_by, rebind_all
from trainboost_kit.contracts.attention import routed_globals
from trainboost_kit.patching.patches import LeaveStock, has_hooks
from trainboost_kit.patching.plans import PlannedPatch
from trainboost_kit.patching.probing import probing

_NAMES = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class RopePatch(PlannedPatch[Together | None]):
    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return any(global_used_by(type(module).forward, name) is not None for name in _NAMES)

    @property
    def record(self) -> PatchRecord:
        return self._rotation.record

    @record.setter
    def record(self, record: PatchRecord) -> None:
        self._rotation = _rotation_for(type(self.module), record)

    def make_plan(self, module: nn.Module) -> Together | None:
        children: Any = module._modules
        # A hook that runs between the projections could change the later ones, or draw random numbers.
        if any(has_hooks(child) for name, child in children.items() if name != "o_proj" and child is not None):
            return None
        layers = [children[name] for name in _PROJECTIONS if children.get(name) is not None]
        for size in (3, 2):  # only some may have adapters
            for some in combinations(layers, size):
                if (together := plan_together(some)) is not None:
                    return together
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `_Rotation` decides between ours and stock, and counts the call, when the layer reaches its RoPE.
        share_input(self.plan())
        if torch.compiler.is_compiling():  # it couldn't resume after a graph break inside `try`
            output = self._rotation.traceable_forward(self.module, *args, **kwargs)
            share_input(None)
            return output
        try:
            return self._rotation.forward(self.module, *args, **kwargs)
        finally:
            share_input(None)


class _Rotation:
    """Serves all of a model's attention layers of one class, so that torch.compile sees the same code in each."""

    def __init__(self, kind: type[nn.Module], record: PatchRecord) -> None:
        self._kind, self.record = kind, record
        stocks = {name: stock for name in _NAMES if (stock := global_used_by(kind.forward, name)) is not None}
        with probing():
            forms = {name: form for name, stock in stocks.items() if (form := find_form(stock))}
            if not forms:
                raise LeaveStock("its RoPE is neither the half-split nor the interleaved one")
            ours = {name: partial(self._rotate, stocks[name], form) for name, form in forms.items()}
            ours |= routed_globals(kind.forward)
            self.forward = rebind_all(kind.forward, ours)
            self.traceable_forward = rebind_all(kind.forward, ours, traceable=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rotation_for, (self._kind, self.record)  # a rebound function can't be pickled

    def _rotate(self, stock: Callable[..., Any], form: Form, *args: Any, **kwargs: Any) -> Any:
        result = form(*args, **kwargs)
        self.record.count(result if isinstance(result, str) else None)
        return stock(*args, **kwargs) if isinstance(result, str) else result


_ROTATIONS: WeakValueDictionary[tuple[type, int], _Rotation] = WeakValueDictionary()


def _rotation_for(kind: type[nn.Module], record: PatchRecord) -> _Rotation:
    rotation = _ROTATIONS.get((kind, id(record)))
    if rotation is None:
        rotation = _ROTATIONS[kind, id(record)] = _Rotation(kind, record)
    return rotation
