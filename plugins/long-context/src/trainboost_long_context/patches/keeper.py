"""Holds one model's activations to a budget. Each batch gets a plan, from the tokens that its first layer sees."""

import os
import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import PatchRecord, UnsupportedModelError
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.contracts.head import fused_head
from trainboost_kit.contracts.recomputation import limit_logits, state_budget
from trainboost_kit.host.memory import SLACK, free_memory
from trainboost_kit.kernels.ops import product_dtype
from trainboost_kit.models.activations import Estimate, Needs, budget_error
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.structure import decoder_layers, repeated_layers
from trainboost_kit.models.widths import token_by_token
from trainboost_kit.patching.patches import LeaveStock, patch_module
from trainboost_long_context.ops.frame import Frame
from trainboost_long_context.patches.ledger import Ledger
from trainboost_long_context.patches.modules import LayerPatch, TilePatch

Strictness = bool | Literal["first_batch"]

_AMPLE = 3  # times the estimate, within which a batch isn't even counted


@dataclass
class Plan:
    needs: Needs
    tokens: int
    in_flight: int = 0
    offloads_memos: bool = False
    excess: int = 0
    """By how much a layer's needs have been seen to pass the estimate."""
    estimate: Estimate | None = None


class Keeper:
    """It outlives its model, for the report, so it holds that only weakly."""

    def __init__(self, budget: int | None, strict: Strictness, folder: str | None, effects: Collection[str]) -> None:
        self._budget, self._strict, self._effects = budget, strict, frozenset(effects)
        self._has_trained = False
        names = "activation_budget", "recomputation", "tiles", "offloading"
        self._batches, self._recomputed, self._tiles, self._offloaded = self._records = [*map(PatchRecord, names)]
        self._ledger = Ledger(self._recomputed, self._offloaded, folder)
        self._model: Callable[[], Any] | None = None
        self._footprint: Footprint | None = None
        self._decoder: set[int] = set()
        self._request: dict[str, Any] | None = None
        self._plans: dict[tuple[Any, ...], Plan | None] = {}
        weakref.finalize(self, limit_logits, id(self), None)

    def apply(self, model: PreTrainedModel) -> None:
        """Again once adapters are in place, since those may wrap the experts."""
        self._decoder, self._footprint = set(map(id, decoder_layers(model).values())), None
        names = {module: name for name, module in model.named_modules()}
        self._tiles.patched = []
        for layer in repeated_layers(model):
            try:
                patch = patch_module(layer, LayerPatch, self._recomputed)
            except LeaveStock as reason:
                raise UnsupportedModelError(f"{names[layer]} can't be held to a budget: {reason}. Undo that.") from None
            patch.keeper, patch.tiled = self, [*token_by_token(layer).values()]
            for module in patch.tiled:
                try:
                    patch_module(module, TilePatch, self._tiles).layer = patch
                    self._tiles.patched.append(names[module])
                except LeaveStock as reason:
                    self._tiles.left[names[module]] = str(reason)
        self._batches.patched = self._recomputed.patched = self._offloaded.patched = [
            names[each] for each in repeated_layers(model)
        ]
        state_budget(model, self._budget)
        if self._model is None:
            model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True)
            model.register_forward_hook(self._end, always_call=True)
        self._model = weakref.ref(model)

    def __deepcopy__(self, memo: Any) -> "Keeper":
        return self  # a reference model's layers then share the policy's plans

    def records(self) -> list[PatchRecord]:
        return [each for each in self._records if each is self._batches or each.active or each.left]

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        shape = next((each.shape[:2] for each in given if isinstance(each, Tensor)), None)
        self._request, self._plans = {"shape": shape, "is_trainers": bool(kwargs.get("fused_lm_head"))}, {}

    def _end(self, *unused: Any) -> None:
        self._has_trained |= torch.is_grad_enabled()
        self._request, self._plans = None, {}
        self._ledger.settle()

    def plan_for(self, layer: nn.Module, x: Tensor, has_mask: bool) -> Plan | None:
        """None for a batch so short that nothing need be done."""
        key = x.shape, x.device, torch.is_grad_enabled(), id(layer) in self._decoder
        if key not in self._plans:
            self._plans = {key: self._plan(x, key[-1], has_mask)}
        return self._plans[key]

    def _plan(self, x: Tensor, is_decoder: bool, has_mask: bool) -> Plan | None:
        model, tokens = self._model and self._model(), x.shape[:-1].numel()
        if model is None or (not torch.is_grad_enabled() and tokens <= 64):
            return None
        self._footprint = self._footprint or Footprint.of_model(model)
        if self._budget is None:
            self._budget = _what_is_free(model, x.device)
        step = self._step(model, x, has_mask)
        tokens = min(tokens, step.rows * step.length) if is_decoder else tokens  # some have several streams a token
        estimate = Estimate(self._footprint, step, tokens)
        self._batches.count()
        limit_logits(id(self), None)
        if not is_decoder:  # a vision tower, whose layers are only measured
            return Plan(Needs(x.nbytes, 0, 0, 0, None, 0), tokens)
        if _AMPLE * estimate.everything <= self._budget:
            return None
        if torch.is_grad_enabled():
            self._check(tokens, estimate.least)
        plan = Plan(estimate.needs(self._budget), tokens, estimate=estimate)
        self._follow(plan, estimate, x.device, bool(estimate.offloaded(self._budget)))
        return plan

    def _follow(self, plan: Plan, estimate: Estimate, device: torch.device, offloads: bool) -> None:
        assert self._budget is not None
        limit_logits(id(self), plan.needs.logit_bytes)
        if offloads and torch.is_grad_enabled():
            has_room = self._ledger.store(device).room() > 3 * estimate.boundaries
            plan.offloads_memos = has_room and self._budget >= estimate.least + estimate.memo_in_flight
            plan.in_flight = estimate.in_flight + plan.offloads_memos * estimate.memo_in_flight

    def _step(self, model: PreTrainedModel, x: Tensor, has_mask: bool) -> Step:
        request, head = self._request or {}, fused_head(model)
        rows, length = request.get("shape") or (x.shape[:-2].numel(), x.shape[-2])
        # A trainer that calls the backbone itself takes its loss in chunks.
        is_fused = head is not None and (head.is_scoring or not request)
        effects = self._effects - {MemoryEffect.WEIGHTS_ON_DISK} - (set() if is_fused else {MemoryEffect.CHUNKED_HEAD})
        if has_mask or (x.shape[:-1] == (rows, length) and rows > 1):
            effects -= {MemoryEffect.LEAN_ATTENTION}  # the batch wasn't flattened
        return Step(
            rows,
            length,
            x.itemsize,
            product_dtype(x).itemsize,
            effects=effects,
            needs_logits=bool(request) and not (is_fused or request["is_trainers"]),
            packed_bits=4 if getattr(model, "is_quantized", False) else None,
            is_on_cpu=x.is_cpu,
        )

    def run_layer(
        self, plan: Plan, function: Callable[[Tensor], Any], x: Tensor, lasting: set[int], is_checkpointed: bool
    ) -> Any:
        assert self._budget is not None
        frame = Frame(function, lasting, self._ledger.note_recomputation)
        output = frame.run(x)
        # The embeddings go before backward, which leaves some room. What a layer keeps beyond that has gradients too.
        spare = max(plan.needs.boundary, plan.needs.kept // 20)
        plan.excess = max(plan.excess, 2 * (frame.size - plan.needs.kept - spare))
        if self._reserve(plan) > self._budget and plan.estimate and plan.needs.tile is None:
            plan.needs, plan.excess = plan.estimate.tiled, 0  # whole layers only seemed to fit, so the rest take tiles
            self._follow(plan, plan.estimate, x.device, offloads=True)
        self._check(plan.tokens, self._reserve(plan))
        if is_checkpointed:  # stock's flag keeps its meaning
            frame.release()
            if MemoryEffect.WEIGHTS_ON_DISK in self._effects and not plan.offloads_memos:  # its bound has no room
                frame.forget_memos()
        self._ledger.add(frame, x.device)
        self._trim(plan, x.device)
        return output

    def _check(self, tokens: int, least: int) -> None:
        assert self._budget is not None
        if least > self._budget and (not self._has_trained if self._strict == "first_batch" else self._strict):
            raise budget_error(self._budget, tokens, least)
        if least > self._budget:
            warnings.warn("A batch may pass the activation budget, even with all given up that can be.", stacklevel=1)

    def _reserve(self, plan: Plan) -> int:
        return max(plan.needs.head, plan.needs.kept + plan.needs.scratch + plan.excess) + plan.in_flight

    def _trim(self, plan: Plan, device: torch.device) -> None:
        assert self._budget is not None
        self._ledger.trim(device, self._budget - self._reserve(plan), plan.offloads_memos)


def _what_is_free(model: nn.Module, device: torch.device) -> int:
    """Less the gradients and Adam's moments, which may be still to come."""
    free = free_memory(device)
    if device.type == "cpu":
        free //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    else:
        free += torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    shards = (getattr(each, "to_local", each.detach)() for each in model.parameters() if each.requires_grad)
    return max(1, int(free / SLACK["cpu" if device.type == "cpu" else "gpu"]) - 3 * sum(each.nbytes for each in shards))
