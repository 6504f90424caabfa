"""Chooses which of a batch's tokens to compute, and which of them rows can share."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainboost import PatchRecord
from trainboost_kit.contracts import head as protocol
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.models.files import fixed_frequencies_limit
from trainboost_kit.outputs.readers import Call
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.state import current_state
from trainboost_padding_free import layout as layouts
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops import choice
from trainboost_padding_free.ops.attention import MAX_MASKED_KEYS
from trainboost_padding_free.ops.backend import LayerSpec
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.batch import Batch, labels_in, pooled_tokens
from trainboost_padding_free.patches.shared_masks import SharedMasks
from trainboost_padding_free.spans import Indices

_MIN_SAVING = 0.02


class Planner:
    sharing: PatchRecord | None = None
    """The record of prefix sharing, if that is on."""
    is_classifier = False
    """Whether the model reads one token of each row, with or without labels."""
    shift_limit = 0
    """Up to this position, the model depends only on relative positions."""
    ignores_left_padding = False
    """Whether its recurrent layers are known to carry nothing from left padding."""

    def __init__(self, backbone: Any, is_hybrid: bool) -> None:
        self._backbone, self._is_hybrid = backbone, is_hybrid
        self.shared_masks = SharedMasks()
        self._specs: list[LayerSpec] = []
        """The kinds of attention layer that a recent batch met. They only guide the choice of the fastest way."""

    @property
    def _config(self) -> PreTrainedConfig:
        return self._backbone.config.get_text_config()

    def note_layers(self, layout: Layout) -> None:
        """After its batch has run."""
        self._specs = [*layout.spans.ran] or self._specs

    def plan(self, batch: Batch, call: Call) -> Layout:
        if batch.keeps_shape:
            return self._plan_in_shape(batch)
        # Only a call with labels, whose logits nobody else reads, shows which positions the loss needs.
        is_loss = labels_in(call.kwargs) is not None and not (self.is_classifier or call.reason)
        request = call.kwargs if is_loss else {}
        if self.is_classifier:
            batch = batch._replace(scored=pooled_tokens(batch, self._config))
        whole = self.documents(batch)
        # Only a trainer that asks for scores is sure to read nothing but the labelled positions.
        scored = batch.scored
        if scored is None or not scored.any() or not _wants_only_scores(self._backbone, request):
            scored = None
        documents = whole if scored is None or batch.looks_ahead else layouts.without_unscored_tails(whole, scored)
        positions = batch.positions.reshape(-1)
        follows_length = fixed_frequencies_limit(self._config) < math.inf
        if follows_length and positions.max() > max(positions[each[-1]] for each in documents):
            documents.append(np.array([positions.argmax()]))  # a dropped token, kept only for its position

        documents, shared, flat_positions = self._share(documents, batch, request, call)
        rows = len(batch.positions) if batch.real is None else batch.real.any(1).sum()
        if sum(map(len, documents)) - sum(shared) > (1 - _MIN_SAVING) * positions.size and len(whole) <= rows:
            may_hold_scores = max(map(len, whole)) <= MAX_MASKED_KEYS and not has_budget(self._backbone)
            if may_hold_scores and not any(map(choice.has_kernel, self._specs)):
                raise LeaveStock(f"the batch has under {_MIN_SAVING:.0%} padding and shared prefixes")
            if batch.device.type == "cuda" and sum(map(len, whole)) == positions.size:
                # Equal rows can run as a batch, as stock's do.
                documents, shared, flat_positions = whole, [0] * len(whole), batch.positions

        inputs = {"position_ids": flat_positions} | ({} if batch.tokens is None else {"input_ids": batch.tokens})
        return layouts.arrange(documents, shared, batch.positions.shape, batch.device, scored, inputs)

    def _plan_in_shape(self, batch: Batch) -> Layout:
        documents = layouts.with_padding(layouts.find_documents(batch.positions, batch.real), batch.positions.size)
        inputs = {"position_ids": batch.positions}
        layout = layouts.arrange(documents, [0] * len(documents), batch.positions.shape, batch.device, None, inputs)
        return replace(layout, keeps_shape=True)

    def choose_backends(self, layout: Layout) -> None:
        """Before the layers run, so that none of them waits for a timing or a copy."""
        for spec in self._specs if layout.spans.bucket is None else ():
            choice.choose(spec, layout.spans)
            layout.spans.table(spec.device)

    def documents(self, batch: Batch) -> list[Indices]:
        if batch.real is None and (np.diff(batch.positions) > 1).any():
            raise LeaveStock("the positions skip forward")
        documents = layouts.find_documents(batch.positions, batch.real)
        if getattr(self._config, "sliding_window", None) and any(each[-1] - each[0] >= len(each) for each in documents):
            raise LeaveStock("a sliding window would span padding inside a row")
        if self._is_hybrid and batch.real is not None:
            resumes = batch.real[:, 1:] > batch.real[:, :-1]
            if (resumes & (batch.real.cumsum(1)[:, :-1] > 0) if self.ignores_left_padding else resumes).any():
                raise LeaveStock("its recurrent layers carry state from padding to the tokens after it")
        if batch.scored is not None and batch.real is not None and (batch.scored & ~batch.real).any():
            raise LeaveStock("a label is predicted from a padded position")
        if not documents:
            raise LeaveStock("the batch is all padding")
        return documents

    def _share(
        self, documents: list[Indices], batch: Batch, request: dict[str, Any], call: Call
    ) -> tuple[list[Indices], list[int], Indices]:
        """The result of `layouts.share_prefixes`, and the positions to run with."""
        tokens, positions = batch.tokens if self._may_share(batch, request, call) else None, batch.positions
        found = *layouts.share_prefixes(documents, positions, tokens), positions
        # Left padding puts one prefix at other positions in each row, which a rotary embedding doesn't notice.
        is_staggered = len({positions.flat[each[0]] for each in documents}) > 1
        if tokens is not None and is_staggered and batch.may_shift and positions.max() < self.shift_limit:
            positions = layouts.from_zero(documents, positions)
            moved = *layouts.share_prefixes(documents, positions, tokens), positions
            return moved if sum(moved[1]) > sum(found[1]) else found
        return found

    def _may_share(self, batch: Batch, request: dict[str, Any], call: Call) -> bool:
        if self.sharing is None:
            return False
        reason = None
        if batch.tokens is None or self.adds_noise():
            reason = "equal tokens may have unequal embeddings"
        elif (call.model_state or current_state(self._backbone)).derive(self._has_dropout):
            reason = self.shared_masks.fallback_reason(self._backbone, request)
        if reason and (call.has_reached_backbone or call.is_direct):  # not in a prediction
            self.sharing.fallbacks[reason] += 1
        return reason is None

    def _has_dropout(self, model: nn.Module) -> bool:
        return checks.has_dropout(self._backbone)

    def adds_noise(self) -> bool:
        return self._backbone.training and hasattr(self._backbone.get_input_embeddings(), "neftune_noise_alpha")

    def always_shares(self) -> bool:
        """In a call that asks only for scores, with no balancing loss."""
        masks = self.shared_masks
        allows_dropout = masks.is_wanted and not masks.has_other_loss
        return self.sharing is not None and (allows_dropout or not checks.has_dropout(self._backbone))

    def may_share_prompts(self) -> bool:
        """In a rollout. With shared dropout masks, each completion keeps its own distribution."""
        return self.sharing is not None and (self.shared_masks.is_wanted or not checks.has_dropout(self._backbone))


def _wants_only_scores(backbone: PreTrainedModel, request: dict[str, Any]) -> bool:
    return bool(request.get("fused_lm_head")) and not protocol.wants_router_logits(backbone, request)
