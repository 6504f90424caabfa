"""The LM-head loss, inside the model's own forward.

In a call that it serves, the head module scores the labels and returns empty logits. So the model's forward
still does everything else (autocast, scaling the hidden states, the balancing loss), and whatever gathers the head's
weight still runs. This is done from hooks, so it survives a trainer that replaces `forward`. The model's
`Readers` say when the logits may be skipped, and compute them later if something reads them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.loss.loss_utils import ForCausalLMLoss

from trainboost import PatchRecord
from trainboost_fused_ops.ops.cross_entropy import cross_entropy
from trainboost_fused_ops.ops.head import RowScores, Targets, score_rows
from trainboost_fused_ops.ops.scores import labelled_rows
from trainboost_fused_ops.patches.head_probe import backbone_numbers, measure_head, trainer_problem
from trainboost_kit.compat.hooks import forward_slot
from trainboost_kit.contracts import head as protocol
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.contracts.head import Model
from trainboost_kit.kernels.tensors import product_dtype, upload
from trainboost_kit.models.structure import backbone_name
from trainboost_kit.outputs.readers import Call, Readers
from trainboost_kit.patching.patches import LeaveStock, has_hooks, is_plain_tensor
from trainboost_kit.patching.threads import THREAD
from trainboost_kit.patching.watchers import has_user_hook


def patch_head(model: PreTrainedModel, record: PatchRecord, loss_record: PatchRecord) -> None:
    """`record` counts fused heads, and `loss_record` the losses taken from logits that a caller needed."""
    try:
        patch = protocol.fused_head(model) or HeadPatch(model)
        if not isinstance(patch, HeadPatch):
            raise LeaveStock("another plugin has fused it")
    except LeaveStock as reason:
        record.left["lm_head"] = str(reason)
    else:
        patch.record, patch.loss_record = record, loss_record
        record.patched, loss_record.patched = ["lm_head"], ["loss_function"]


@dataclass
class _Scoring:
    """One forward call whose head is fused."""

    score: Callable[[Tensor], Tensor]
    head: nn.Linear
    kwargs: dict[str, Any]
    targets: Tensor
    labelled: Tensor
    options: protocol.HeadOptions
    scores: RowScores | None = None
    router_logits: tuple[Tensor, ...] | None = None


class _HeadForward:
    """A head's forward from its first fused call on. Any call that isn't one gets the forward that it had."""

    def __init__(self, head: nn.Module, previous: Callable[..., Tensor] | None) -> None:
        self.head, self.previous = head, previous

    @property
    def __wrapped__(self) -> Callable[..., Tensor]:
        return self.previous or partial(type(self.head).forward, self.head)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        scoring = THREAD.calls[-1].scoring if THREAD.calls else None
        if scoring is None or scoring.head is not self.head:
            return self.__wrapped__(*args, **kwargs)
        return scoring.score(*args, **kwargs)


class HeadPatch:
    record: PatchRecord
    loss_record: PatchRecord
    is_mean_loss = True
    """Whether the trainer weighs every label alike."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._traits, self._settings = measure_head(model), _settings(model)
        self._trainer_problems: dict[Callable[..., Any], str | None] = {}
        self._readers = Readers.of(model)
        protocol.set_fused_head(model, self)
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after, prepend=True)  # before `Readers` ends the call
        if hasattr(model.config.get_text_config(), "output_router_logits"):
            model.get_submodule(str(backbone_name(model))).register_forward_hook(self._take_routers, prepend=True)
        if model.loss_function is ForCausalLMLoss:
            model.loss_function = self._loss

    @property
    def is_scoring(self) -> bool:
        return self._scoring() is not None

    def can_score(self, model: PreTrainedModel) -> bool:
        head = _active_head(model)
        problem = _head_problem(head, {}) or self._measure_if_changed(model) or self._loss_problem(model)
        return not (problem or has_hooks(head))

    def _scoring(self) -> _Scoring | None:
        return None if (call := self._readers.call) is None else call.scoring

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer_problems": {}}

    @torch.compiler.disable
    def _before(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wants_scores = kwargs.get("fused_lm_head")
        labelled = kwargs.get("labels") is not None or (wants_scores and kwargs.get("shift_labels") is not None)
        # Outside training, a caller who passes labels usually wants the logits too.
        if not labelled or not (wants_scores or (model.training and torch.is_grad_enabled())):
            return None
        head, forward = _active_head(model), protocol.trainer_forward(model) if wants_scores else None
        options = protocol.HeadOptions() if forward is None else protocol.head_options(forward)
        # For a float32 head, TRL gives the module a forward that its own scores don't use.
        reason = _head_problem(head, kwargs, options.in_float32) or self._measure_if_changed(model)
        if reason is None:
            reason = self._loss_problem(model) if forward is None else self._trainer_problem(model, forward, kwargs)
        call = self._readers.call
        if call is None or (reason := reason or self._reader_problem(call, head)):
            self.record.count(reason or "the model is compiled as one graph")
            return None
        if not isinstance(previous := vars(head).get(slot := forward_slot(head)), _HeadForward):
            setattr(head, slot, _HeadForward(head, previous))
        ignored = kwargs.get("ignore_index", protocol.IGNORE_INDEX)
        targets = protocol.next_token_targets(kwargs.get("labels"), kwargs.get("shift_labels"), ignored)
        # Read the labels now, while the GPU's queue is short. After the layers, the host would wait for them all.
        labelled = labelled_rows(targets, max(head.out_features, len(head.weight)), ignored)  # it may be sharded now
        call.scoring = _Scoring(self._score, head, kwargs, targets, labelled, options)
        return args, protocol.without_score_arguments(kwargs) if wants_scores else kwargs

    @torch.compiler.disable
    def _score(self, hidden: Tensor) -> Tensor:
        call = THREAD.calls[-1]
        scoring: _Scoring = call.scoring
        head, kwargs, targets = scoring.head, scoring.kwargs, scoring.targets.to(hidden.device)
        ignored = kwargs.get("ignore_index", protocol.IGNORE_INDEX)
        labelled = scoring.labelled if len(head.weight) >= head.out_features else None
        support = protocol.support_of_targets(kwargs) if kwargs.get("fused_lm_head") else None
        support = None if support is None else support.to(hidden.device, torch.long)
        shape, rows = hidden.shape[:-1], None
        if call.flat is not None:  # only the labelled rows are copied out
            shape, rows = targets.shape, upload(scoring.labelled, hidden.device)
            hidden = hidden.index_select(1, call.flat.places.to(hidden.device)[rows])
            targets, support = targets.flatten()[rows], None if support is None else support.flatten(0, 1)[None, rows]
            labelled = None if labelled is None else torch.arange(len(rows), device="cpu")
        try:
            scoring.scores = score_rows(
                hidden,
                self._traits.head(head, scoring.options.temperature),
                Targets(targets.reshape(hidden.shape[:-1]), ignored, labelled, support),
                in_float32=scoring.options.in_float32,
                is_mean_loss=self.is_mean_loss,
            )
        except KeyboardInterrupt:
            self._readers.abandon_call()
            raise
        if rows is not None:
            placed = (each.new_zeros(shape.numel()).index_copy(0, rows, each[0]).view(shape) for each in scoring.scores)
            scoring.scores = RowScores(*placed)
        self.record.calls += 1
        call.skipped.logits = shape
        return hidden.new_empty(len(hidden), 0, len(head.weight), dtype=product_dtype(hidden))

    @torch.compiler.disable
    def _loss(
        self,
        logits: Tensor,
        labels: Tensor | None,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = protocol.IGNORE_INDEX,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The model's `loss_function`: from the head's scores if it was fused, and from the logits otherwise."""
        if not is_plain_tensor(logits):
            return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        if (scoring := self._scoring()) is not None and scoring.scores is not None:
            return protocol.mean_loss(-scoring.scores.log_probs.sum(), len(scoring.labelled), num_items_in_batch)
        self.loss_record.calls += 1
        targets = protocol.next_token_targets(labels, shift_labels, ignore_index).to(logits.device).reshape(-1)
        total = cross_entropy(logits.reshape(-1, vocab_size), targets, reduction="sum", ignore_index=ignore_index)
        return protocol.mean_loss(total, targets != ignore_index, num_items_in_batch)

    @torch.compiler.disable
    def _after(self, model: PreTrainedModel, args: tuple[Any, ...], output: Any) -> Any:
        if (call := self._readers.call) is None or call.scoring is None:
            return None
        scoring, call.scoring = call.scoring, None
        wants_scores = scoring.kwargs.get("fused_lm_head")
        if scoring.scores is None:  # a deep copy of a TRL trainer's model, whose plain forward is still the original's
            self.record.count("the model's forward never called its head")
            return model.forward(*args, **scoring.kwargs) if wants_scores else None
        kwargs = scoring.kwargs
        if call.flat is not None and scoring.router_logits:
            output = SimpleNamespace(router_logits=scoring.router_logits)
            kwargs = kwargs | {"attention_mask": call.flat.copies(kwargs.get("attention_mask"))}
        return protocol.token_scores(model, kwargs, output, *scoring.scores) if wants_scores else None

    @torch.compiler.disable
    def _take_routers(self, backbone: nn.Module, args: Any, output: Any) -> Any:
        """The model's own balancing loss fails on flat ones, and on the none that a mixture's dense variant has."""
        routers, call = getattr(output, "router_logits", None), self._readers.call
        if call is not None and call.flat is not None:
            call.scoring.router_logits = routers
        elif routers != ():
            return None
        return None if routers is None else replace(output, router_logits=None)

    def _measure_if_changed(self, model: PreTrainedModel) -> str | None:
        if (settings := _settings(model)) != self._settings:
            try:
                self._traits, self._settings, self._trainer_problems = measure_head(model), settings, {}
            except LeaveStock as reason:
                return str(reason)
        return None

    def _loss_problem(self, model: PreTrainedModel) -> str | None:
        is_ours = model.loss_function == self._loss and self._traits.uses_loss_function
        return None if is_ours else "the model has its own loss function"

    def _reader_problem(self, call: Call, head: nn.Module) -> str | None:
        reason = call.reason or (self._readers.watcher() if has_user_hook(head) else None)
        if reason is not None:
            return self._readers.explain(reason)
        return "the head has hooks" if has_hooks(head) and not call.kwargs.get("fused_lm_head") else None

    def _trainer_problem(self, model: PreTrainedModel, forward: Any, kwargs: dict[str, Any]) -> str | None:
        if protocol.unknown_score_arguments(forward, kwargs):
            return "the trainer asks for scores that the patch doesn't know"
        if protocol.wants_router_logits(model, kwargs) and not self._traits.has_router_logits:
            return "the model's forward drops its router logits"
        if forward not in (problems := self._trainer_problems):
            problems = self._trainer_problems = {forward: trainer_problem(model, self._traits, forward)}
        return problems[forward]


def job_fallback_reason(model: PreTrainedModel, args: TrainingArguments) -> str | None:
    """Why every step of this job will fall back to the stock head, if it will."""
    if args.label_smoothing_factor:
        return "label_smoothing_factor needs the full logits"
    head = _active_head(model)
    return None if type(head) is nn.Linear else _head_problem(head, {})  # a sharded weight will be gathered first


def _settings(model: PreTrainedModel) -> list[tuple[str, Any]]:
    """Every number that a scale or soft-cap could come from."""
    members = (*vars(model).items(), *vars(model.config.get_text_config()).items(), *backbone_numbers(model).items())
    return [(name, value) for name, value in members if type(value) in (int, float)]


def _active_head(model: Model) -> Any:
    """The module that computes the logits, which may be the trainable copy that PEFT's `modules_to_save` made."""
    head = model.get_output_embeddings()
    if "modules_to_save" not in head._modules:
        return head
    names = head.active_adapters
    in_use = names and not head.disable_adapters and all(name in head.modules_to_save for name in names)
    return head.modules_to_save[names[0]] if in_use else head.original_module


def _head_problem(head: Any, kwargs: dict[str, Any], ignores_forward: bool = False) -> str | None:
    own = vars(head).get("forward")
    own = own.previous if isinstance(own, _HeadForward) else own
    is_stock = ignores_forward or own is None or getattr(getattr(own, "__self__", None), "replaces", False)
    replaced = not is_stock and forward_slot(head) == "forward"
    # The head's weight enters only PyTorch's products, so it may be on disk, or decoded as it is read.
    is_dense = type(head) is nn.Linear and (is_plain_tensor(head.weight) or isinstance(head.weight, DeferredTensor))
    is_packed = isinstance(head, nn.Linear) and hasattr(head, "weight_format") and is_plain_tensor(head.qweight)
    if replaced or not (is_dense or is_packed):
        return "the head is adapted, quantised or sharded"
    kept = kwargs.get("logits_to_keep", 0)
    return "the caller asks for some of the logits" if isinstance(kept, Tensor) or kept else None
