"""Makes one merged call of a model, and answers a microbatch's call from its part of that.

A TRL trainer asks for each token's scores, so there the head is merged too. For any other call only the backbone is,
and the model's own forward then runs its head and loss, whatever they are, on each microbatch's states.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import ConfigurationError
from trainboost_kit.compat.torch import CALL_OVERRIDE, hooked_call
from trainboost_kit.contracts import head as protocol
from trainboost_kit.patching.attributes import replacing
from trainboost_padding_free.merging.rows import PackedRow
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import BATCH_ARGUMENTS, labels_in

_VARY = BATCH_ARGUMENTS | {"labels", "shift_labels", "num_items_in_batch"}


class Interceptor:
    """Stands outside the hooks of `module`, which is a model or its backbone, and inside DDP's."""

    problem: str | None = None
    """Why this model's calls can't be merged, once one has shown that."""

    def __init__(self, module: nn.Module, patch: BackbonePatch) -> None:
        self.module, self.patch = module, patch
        self._answers: dict[int, Callable[[Interceptor, dict[str, Any]], Any]] = {}
        self._backbones: dict[int, Callable[..., Any]] = {}
        """Both by thread, since another thread's calls are no part of the pass."""

    @contextmanager
    def answering(self, answer: Callable[["Interceptor", dict[str, Any]], Any]) -> Iterator[None]:
        with (
            replacing(self, "_answers", {get_ident(): answer}),
            replacing(self.patch.module, CALL_OVERRIDE, self._call_backbone),
            replacing(self.module, CALL_OVERRIDE, self._call),
        ):
            yield

    def state(self, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All but the rows that decides a call's result."""
        adapters = (getattr(self.module, name, None) for name in ("active_adapter", "has_active_enabled_adapter"))
        has_labels = labels_in(kwargs) is not None
        return self, self.module.training, torch.is_grad_enabled(), *adapters, has_labels, _options(kwargs)

    def run(self, row: PackedRow, kwargs: dict[str, Any]) -> Any:
        """The scores or the backbone's output for `row`, with the options of this call. None if that can't be had."""
        merged, flat_calls, output = _options(kwargs) | row.inputs | {"use_cache": False}, self.patch.record.calls, None
        if labels_in(kwargs) is not None and not self.patch.planner.is_classifier:
            merged["shift_labels"] = row.shift_labels()
        try:
            with self.patch.readers.trusting({}):
                is_whole = self.module is self.patch.module or self._wants_scores(kwargs)
                output = hooked_call(self.module)(**merged) if is_whole else self._run_backbone(merged)
        except ConfigurationError:
            if self.patch.problem is None:  # else the model's first check has just failed, on this packed row
                raise
        if output is None or self.patch.record.calls == flat_calls:
            self.problem = self.patch.problem or "the model didn't take a packed row"
            return None
        return output

    def _run_backbone(self, merged: dict[str, Any]) -> Any:
        """Through the model, whose hooks may gather weights or plan memory. Its head gets a single token."""
        outputs = []

        def keep(*args: Any, **kwargs: Any) -> Any:
            outputs.append(hooked_call(self.patch.module)(*args, **kwargs))
            return outputs[-1]

        if merged.get("fused_lm_head"):
            merged = protocol.without_score_arguments(merged)
        with replacing(self, "_backbones", {get_ident(): keep}):
            hooked_call(self.module)(**merged, **({} if self.patch.planner.is_classifier else {"logits_to_keep": 1}))
        return outputs[0] if len(outputs) == 1 else None

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._answers.get(get_ident())
        if answer is None or args or (part := answer(self, kwargs)) is None:
            return hooked_call(self.module)(*args, **kwargs)
        if self.module is self.patch.module:
            return part
        if self._wants_scores(kwargs):
            return _as_scores(part, kwargs)
        with replacing(self, "_backbones", {get_ident(): lambda *args, **kwargs: part}):
            return hooked_call(self.module)(**kwargs)

    def _call_backbone(self, *args: Any, **kwargs: Any) -> Any:
        return self._backbones.get(get_ident(), hooked_call(self.patch.module))(*args, **kwargs)

    def _wants_scores(self, kwargs: dict[str, Any]) -> bool:
        """A balancing loss is no sum over tokens, so each microbatch needs its router's logits from the backbone."""
        return bool(kwargs.get("fused_lm_head")) and not protocol.wants_router_logits(self.patch.module, kwargs)


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _VARY and not isinstance(value, Tensor)}


def _as_scores(part: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("shift_labels") is None:  # the last position predicts nothing
        part = replace(part, **{name: each[:, :-1] for name, each in part.items() if each is not None})
    loss = protocol.mean_loss(-part.log_probs.sum(), part.label_mask, kwargs.get("num_items_in_batch"))
    return replace(part, loss=loss)
