"""Gives a call's output lazy stand-ins for what the plugins skipped, and computes those if they are read."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from trainboost_kit.compat.torch import (
    CALL_OVERRIDE,
    hooked_call,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    version_of,
)
from trainboost_kit.outputs.fields import map_fields, map_tensors
from trainboost_kit.outputs.lazy import LazyCache, LazyCaches, Spec, graph_leaves, lazy_tensors
from trainboost_kit.outputs.snapshot import Snapshot
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.threads import lock_of

_REPLAYING = threading.RLock()  # so that a replay runs once, and its changes are undone in order


@dataclass
class Skipped:
    """What the plugins left out of one call."""

    logits: tuple[int, ...] | None = None
    """The batch size and sequence length of the logits, if the head didn't compute them."""
    padding: NDArray[np.bool_] | None = None
    """The positions that the backbone left at zero."""
    cache: bool = False
    """Whether stock would have returned a key-value cache."""
    fields: frozenset[str] = frozenset()
    """The outputs that lack some positions, if a patch of the whole model has skipped those."""
    replayed: Any = None
    """What that patch needs to compute them."""

    @property
    def needs_backbone(self) -> bool:
        return self.padding is not None or self.cache or bool(self.fields)

    def __bool__(self) -> bool:
        return self.logits is not None or self.needs_backbone


class Replay:
    """Runs the model's forward again. Real tokens keep the call's own `states`, and so its dropout masks and documents.

    The backbone runs, in stock's shape, only if padded positions or the cache are missing.
    """

    def __init__(
        self,
        model: Any,
        backbone: nn.Module,
        inputs: tuple[tuple[Any, ...], dict[str, Any]],
        states: Any,
        skipped: Skipped,
        snapshot: Snapshot,
        replaying: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._model, self._backbone, self._states, self._skipped = model, backbone, states, skipped
        self._snapshot, self._replaying = snapshot, replaying
        self._fields: dict[str, Any] = {}
        self._loss: Tensor | None = None
        self._loss_version = 0
        self._args, self._kwargs = [map_tensors(_kept, each) for each in inputs[0]], map_fields(_kept, inputs[1])

    def complete(self, output: Any) -> Any:
        skipped, places, specs = self._skipped, {}, {}
        for name, value in output.items():
            for at, each in enumerate([value] if isinstance(value, Tensor) else tree_leaves(value)):
                is_skipped = name == "logits" and skipped.logits is not None
                if is_skipped or name in skipped.fields or self._has_gaps(each):
                    shape = (*(skipped.logits or ()), each.shape[-1]) if is_skipped else each.shape
                    places[id(each)], specs[id(each)] = (name, at), Spec(shape, each.dtype, each.device)

        def compute() -> list[Tensor]:
            return [tree_leaves(self._output[name])[at].to(specs[key].dtype) for key, (name, at) in places.items()]

        stand_ins = {}
        if specs:
            tensors = lazy_tensors(compute, [*specs.values()], graph_leaves(output.loss))
            stand_ins = dict(zip(specs, tensors, strict=True))
            if output.loss.requires_grad:
                self._loss, self._loss_version = output.loss, version_of(output.loss)
            for each in tensors:
                each.link_loss = self._link_loss
        fields = map_fields(lambda each: stand_ins.get(id(each), each), output)
        if skipped.cache:
            name = "past_key_values" if "past_key_values" in output.__dataclass_fields__ else "cache"
            kind = LazyCaches if isinstance(output.get(name), EncoderDecoderCache) else LazyCache
            fields[name] = kind(lambda: self._output[name])
        return replace(output, **fields)

    @property
    @torch.compiler.disable
    def _output(self) -> dict[str, Any]:
        with _REPLAYING:
            if not self._fields:
                self._fields = dict(self._run_model())
                del self._snapshot
        return self._fields

    def _run_model(self) -> Any:
        lock = lock_of(self._backbone)
        usual = getattr(self._backbone, CALL_OVERRIDE) or hooked_call(self._backbone)
        with (
            torch.inference_mode(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each),  # escape a caller's checkpoint
            self._replaying(),
            lock.shared(),
            self._snapshot.restored(lock),
            replacing(self._backbone, CALL_OVERRIDE, partial(self._call_backbone, threading.get_ident(), usual)),
        ):
            return self._model.forward(*self._args, **self._kwargs)

    def _link_loss(self) -> None:
        loss, self._loss = self._loss, None
        if loss is not None and version_of(loss) == self._loss_version:  # the caller may have scaled it in place
            with torch.enable_grad():
                loss.copy_(self._output["loss"])

    def _call_backbone(self, thread: int, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return usual(*args, **kwargs)
        if not self._skipped.needs_backbone:
            return self._states
        whole = hooked_call(self._backbone)(*args, **kwargs)
        for name, value in self._states.items():
            ours, structure = tree_flatten(value)
            whole[name] = tree_unflatten([*map(self._fill, ours, tree_flatten(whole[name])[0])], structure)
        return whole

    def _fill(self, ours: Any, stock: Any) -> Any:
        if not self._has_gaps(ours):
            return ours
        padding = torch.from_numpy(self._skipped.padding).to(ours.device)
        padding = padding if ours.shape[:2] == padding.shape and ours.ndim > 2 else padding.flatten()
        return torch.where(padding.view(*padding.shape, *[1] * (ours.ndim - padding.ndim)), stock, ours)

    def _has_gaps(self, value: Any) -> bool:
        """Whether it lacks the padded positions: its shape is `[batch, length, ...]` or `[batch * length, ...]`."""
        padding = self._skipped.padding
        if padding is None or not isinstance(value, Tensor) or value.ndim < 2:
            return False
        return value.shape[:2] == padding.shape if value.ndim > 2 else len(value) == padding.size


def _kept(tensor: Tensor) -> Tensor:
    """A loop may fill the same tensors with its next batch."""
    return tensor if tensor.requires_grad else tensor.clone()
