"""Makes one merged call of a model, and answers a microbatch's call from its part of that.

Where the loss needs only each token's scores, the head is merged too. For any other call only the backbone is, and the
model's own forward then runs its head and loss, whatever they are, on each microbatch's states.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_kit.compat.torch import CALL_OVERRIDE, hooked_call
from trainboost_kit.contracts import head as protocol
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_padding_free.merging.rows import PackedRow
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import BATCH_ARGUMENTS, labels_in

Answer = Callable[["Interceptor", dict[str, Any]], Any]

_PER_CALL = BATCH_ARGUMENTS | {"labels", "shift_labels", "num_items_in_batch"}


class Interceptor:
    """Stands outside the hooks of `module`, and inside DDP's. That is `model`, a wrapper of it, or its backbone."""

    _answer: PerThread[Answer | None] = PerThread(None)
    _backbone: PerThread[Callable[..., Any] | None] = PerThread(None)
    """What runs in place of the backbone."""

    def __init__(self, module: nn.Module, model: PreTrainedModel, patch: BackbonePatch) -> None:
        self.module, self.model, self.patch = module, model, patch
        self._problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why this model's calls can't be merged, once one has shown that."""
        return self.patch.problem or self._problem

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        """`answer` gives a call's part of the output of `run`, or None to let it run alone."""
        with ExitStack() as stack:
            stack.enter_context(in_this_thread(self, "_answer", answer))
            if not is_compiled(self.module):
                stack.enter_context(replacing(self.patch.module, CALL_OVERRIDE, self._call_backbone))
            stack.enter_context(replacing(self.module, CALL_OVERRIDE, self._call))
            yield

    def state(self, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All but the rows that decides a call's result."""
        adapters = (getattr(self.module, name, None) for name in ("active_adapter", "has_active_enabled_adapter"))
        has_labels = labels_in(kwargs) is not None
        return self, self.model.training, torch.is_grad_enabled(), *adapters, has_labels, _options(kwargs)

    def run(self, row: PackedRow, kwargs: dict[str, Any]) -> Any:
        """The scores or the backbone's output for `row`, with the options of this call. None if that can't be had."""
        merged, wants_scores = _options(kwargs) | row.inputs | {"use_cache": False}, self._needs_only_scores(kwargs)
        if is_compiled(self.module) and not wants_scores:
            self._problem = "the model is compiled as a whole, and its loss needs more than each token's score"
            return None
        if labels_in(kwargs) is not None and not self.patch.planner.is_classifier:
            merged["shift_labels"] = row.shift_labels()
        flat_calls, output = self.patch.record.calls, None
        try:
            with self.patch.readers.trusting({}):
                if wants_scores:
                    output = hooked_call(self.module)(**merged | {"fused_lm_head": True})
                else:
                    output = self._run_backbone(merged)
        except UnsupportedModelError:
            if self.patch.problem is None:  # else the model's first check has just failed, on this packed row
                raise
        is_apart = self.patch.record.calls > flat_calls or bool((row.inputs["position_ids"].diff() == 1).all())
        if output is None or not is_apart or _has_scores(output) != wants_scores:
            self._problem = "the model didn't take a packed row"
            return None
        return output

    def _needs_only_scores(self, kwargs: dict[str, Any]) -> bool:
        if protocol.wants_router_logits(self.model, kwargs):  # a balancing loss is no sum over tokens
            return False
        if protocol.trainer_forward(self.model):
            return bool(kwargs.get("fused_lm_head"))
        reads_only_loss = kwargs.get("labels") is not None and self.patch.readers.trusted_batch is not None
        head = protocol.fused_head(self.model)
        return reads_only_loss and head is not None and head.can_score(self.model)

    def _run_backbone(self, merged: dict[str, Any]) -> Any:
        """Through the model, if the trainer calls that, since its hooks may gather weights or plan memory."""
        if self.module is self.patch.module:
            return hooked_call(self.module)(**merged)
        outputs = []
        routers = {"output_router_logits": True} if protocol.wants_router_logits(self.model, merged) else {}

        def keep(*args: Any, **kwargs: Any) -> Any:
            outputs.append(hooked_call(self.patch.module)(*args, **kwargs | routers))
            return outputs[-1]

        # Only the backbone's output is wanted, so the model takes no balancing loss, and the logits of one token.
        merged = protocol.without_score_arguments(merged) if merged.get("fused_lm_head") else merged
        merged |= dict.fromkeys(routers, False) | ({} if self.patch.planner.is_classifier else {"logits_to_keep": 1})
        with in_this_thread(self, "_backbone", keep):
            hooked_call(self.module)(**merged | {"return_dict": True})
        return replace(outputs[0]) if len(outputs) == 1 else None  # a copy lacks the fields that a hook set to None

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if self._answer is None or args or (part := self._answer(self, kwargs)) is None:
            return hooked_call(self.module)(*args, **kwargs)
        if self.module is self.patch.module:
            return part
        if _has_scores(part):
            return _with_loss(part, kwargs)
        with in_this_thread(self, "_backbone", lambda *args, **kwargs: part):
            return hooked_call(self.module)(**kwargs)

    def _call_backbone(self, *args: Any, **kwargs: Any) -> Any:
        return (self._backbone or hooked_call(self.patch.module))(*args, **kwargs)


def is_compiled(module: nn.Module | None) -> bool:
    """Whether it is what `torch.compile(model)` returns."""
    return type(module).__name__ == "OptimizedModule"


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _PER_CALL and not isinstance(value, Tensor)}


def _has_scores(output: Any) -> bool:
    return hasattr(output, "log_probs")


def _with_loss(scores: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("shift_labels") is None:  # the last position predicts nothing
        scores = replace(scores, **{name: each[:, :-1] for name, each in scores.items() if each is not None})
    loss = protocol.mean_loss(-scores.log_probs.sum(), scores.label_mask, kwargs.get("num_items_in_batch"))
    return replace(scores, loss=loss)
