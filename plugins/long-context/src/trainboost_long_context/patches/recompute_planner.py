"""Holds one model's activations to a budget. Each batch gets a plan, from the tokens that its first layer sees."""

import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from trainboost import PatchRecord
from trainboost_kit.contracts.capabilities import MemoryEffect
from trainboost_kit.contracts.head import fused_head
from trainboost_kit.contracts.recomputation import limit_logits, state_budget
from trainboost_kit.host.buffers import pool_problem
from trainboost_kit.host.memory import SLACK, usable_memory
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.models.activations import Estimate, Needs, budget_error
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.models.optimizer_memory import measure_optimizer
from trainboost_kit.models.structure import decoder_layers
from trainboost_kit.patching.threads import THREAD
from trainboost_long_context.ops.checkpoint import LayerCheckpoint
from trainboost_long_context.patches.checkpoint_stack import CheckpointStack

Strictness = bool | Literal["first_batch"]

_AMPLE = 3  # a budget of this many times the estimate is safe, so the layers then run as they are


@dataclass
class BatchPlan:
    budget: int
    needs: Needs
    estimate: Estimate
    is_decoder: bool
    in_flight: int = 0
    """Bytes that stay on the device while they are being offloaded."""
    offloads_attention: bool = False
    excess: int = 0
    """The most by which a layer was seen to pass the estimate."""

    @property
    def reserve(self) -> int:
        needs = self.needs
        return max(needs.head, needs.saved + needs.scratch + self.excess) + needs.gradients + self.in_flight


class _ThreadState:
    """Each thread's own call and checkpoints: to drop another thread's would race with its backward."""

    def __init__(self, recomputed: PatchRecord, offloaded: PatchRecord, folder: str | None) -> None:
        self.request: dict[str, Any] = {}
        self.plans: dict[tuple[Any, ...], BatchPlan | None] = {}
        self.checkpoints = CheckpointStack(recomputed, offloaded, folder)
        weakref.finalize(self.checkpoints, limit_logits, id(self.checkpoints), None)

    def limit_logits(self, size: int | None) -> None:
        limit_logits(id(self.checkpoints), size)


class RecomputePlanner:
    """It outlives its model, for the report, so it holds the model weakly."""

    def __init__(self, budget: int | None, strict: Strictness, folder: str | None, effects: Collection[str]) -> None:
        self._budget, self._strict, self._effects = budget, strict, frozenset(effects)
        self._folder, self._has_trained = folder, False
        self.train_args: TrainingArguments | None = None
        names = "activation_budget", "recomputation", "tiles", "offloading"
        self._batches, self.recomputed, self.tiles, self._offloaded = self._records = [*map(PatchRecord, names)]
        self._model: Callable[[], Any] | None = None
        self._footprint: Footprint | None = None
        self._decoder: set[int] = set()

    @property
    def _thread(self) -> _ThreadState:
        if self not in THREAD.budgets:
            THREAD.budgets[self] = _ThreadState(self.recomputed, self._offloaded, self._folder)
        return THREAD.budgets[self]

    def attach(self, model: PreTrainedModel, layer_names: list[str]) -> None:
        self._decoder, self._footprint = set(map(id, decoder_layers(model).values())), None
        self._batches.patched = self.recomputed.patched = self._offloaded.patched = layer_names
        state_budget(model, self._budget)
        if self._model is None:
            model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True)
            model.register_forward_hook(self._end, always_call=True)
        self._model = weakref.ref(model)

    def __deepcopy__(self, memo: Any) -> "RecomputePlanner":
        return self  # a reference model's layers then share the policy's plans

    def records(self) -> list[PatchRecord]:
        return [each for each in self._records if each is self._batches or each.active or each.left]

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # compiled layers run as they are
            return
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        shape = next((each.shape[:2] for each in given if isinstance(each, Tensor)), None)
        request = {"shape": shape, "is_trainers": bool(kwargs.get("fused_lm_head"))}
        # Merged microbatches pass the layers together, and then reach the head one at a time.
        request["skips_head"] = isinstance(kept := kwargs.get("logits_to_keep"), int) and kept == 1
        self._thread.request, self._thread.plans = request, {}

    def _end(self, *unused: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._has_trained |= torch.is_grad_enabled()
        self._thread.request, self._thread.plans = {}, {}
        self._thread.checkpoints.finish_copies()

    def plan_for(self, layer: nn.Module, x: Tensor, has_mask: bool) -> BatchPlan | None:
        """None for a batch so short that nothing need be done."""
        key = x.shape, x.device, torch.is_grad_enabled(), id(layer) in self._decoder
        if key not in self._thread.plans:
            self._thread.plans = {key: self._plan(x, key[-1], has_mask)}
        return self._thread.plans[key]

    def _plan(self, x: Tensor, is_decoder: bool, has_mask: bool) -> BatchPlan | None:
        model, tokens = self._model and self._model(), x.shape[:-1].numel()
        if model is None or (not torch.is_grad_enabled() and tokens <= 64):
            return None
        self._footprint = self._footprint or Footprint.of_model(model)
        if self._budget is None:
            self._budget = _automatic_budget(model, x.device, self.train_args)
        step = self._step(model, x, has_mask)
        # Some decoders have several residual streams for each token.
        tokens = min(tokens, step.rows * step.length) if is_decoder else tokens
        stays_flat = bool(THREAD.calls) and THREAD.calls[-1].flat is not None
        estimate = Estimate(self._footprint, step, tokens, stays_flat)
        self._batches.count()
        self._thread.limit_logits(None)
        if not is_decoder:  # the estimate doesn't cover a vision tower, whose layers are only counted as they run
            return BatchPlan(self._budget, Needs(), estimate, is_decoder=False)
        if _AMPLE * estimate.everything <= self._budget:
            return None
        plan = BatchPlan(self._budget, estimate.needs(self._budget), estimate, is_decoder=True)
        if torch.is_grad_enabled():
            self._check(plan, estimate.least)
            if x.is_cpu and (problem := pool_problem()):
                warnings.warn(
                    f"The process may grow far past its activation budget. There is no buffer pool: {problem}. "
                    "Call trainboost.return_freed_memory() first, or use --allocator return.",
                    stacklevel=1,
                )
        self._apply_plan(plan, x.device, bool(estimate.offloaded(self._budget)))
        return plan

    def _apply_plan(self, plan: BatchPlan, device: torch.device, offloads: bool) -> None:
        """Limits the head's logits, and decides whether attention's outputs are offloaded with the inputs."""
        self._thread.limit_logits(plan.needs.logit_bytes)
        if offloads and torch.is_grad_enabled():
            estimate = plan.estimate
            has_room = self._thread.checkpoints.store(device).room() > 3 * estimate.layer_inputs
            plan.offloads_attention = has_room and plan.budget >= estimate.least + estimate.attention_in_flight
            plan.in_flight = estimate.input_in_flight + plan.offloads_attention * estimate.attention_in_flight

    def _step(self, model: PreTrainedModel, x: Tensor, has_mask: bool) -> Step:
        request, head = self._thread.request, fused_head(model)
        rows, length = request.get("shape") or (x.shape[:-2].numel(), x.shape[-2])
        # A trainer that calls the backbone itself takes its loss in chunks.
        is_fused = head is not None and (head.is_scoring or not request or request["skips_head"])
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
        self, plan: BatchPlan, function: Callable[[Tensor], Any], x: Tensor, persistent: set[int], is_checkpointed: bool
    ) -> Any:
        checkpoint = LayerCheckpoint(function, persistent, self._thread.checkpoints.note_recomputation)
        output = checkpoint.run(x)
        # The embeddings are freed before backward, which leaves some room. Any more counts twice, for its gradients.
        spare = max(plan.estimate.layer_input if plan.is_decoder else x.nbytes, plan.needs.saved // 20)
        plan.excess = max(plan.excess, 2 * (checkpoint.size - plan.needs.saved - spare))
        if plan.reserve > plan.budget and plan.is_decoder and plan.needs.tile is None:
            plan.needs, plan.excess = plan.estimate.tiled, 0  # whole layers only seemed to fit, so the rest take tiles
            self._apply_plan(plan, x.device, offloads=True)
        self._check(plan, plan.reserve)
        if is_checkpointed:  # stock's flag keeps its meaning
            checkpoint.drop_activations()
            if MemoryEffect.WEIGHTS_ON_DISK in self._effects and not plan.offloads_attention:
                checkpoint.drop_attention()  # streaming's bound leaves no room for it
        self._thread.checkpoints.add(checkpoint, x.device)
        self._thread.checkpoints.trim(x.device, plan.budget - plan.reserve, plan.offloads_attention)
        return output

    def _check(self, plan: BatchPlan, least: int) -> None:
        if least > plan.budget and (not self._has_trained if self._strict == "first_batch" else self._strict):
            raise budget_error(plan.budget, plan.estimate.tokens, least)
        if least > plan.budget:
            warnings.warn("A batch may pass the activation budget, even with tiles and offloading.", stacklevel=1)


def _automatic_budget(model: nn.Module, device: torch.device, args: TrainingArguments | None) -> int:
    """What is free, less the gradients and the optimizer's state, which may not exist yet."""
    shards = [getattr(each, "to_local", each.detach)() for each in model.parameters() if each.requires_grad]
    optimizer = measure_optimizer(args, ((each.shape, each.dtype) for each in shards), device.type == "cpu")
    room = int(usable_memory(device) / SLACK["cpu" if device.type == "cpu" else "gpu"])
    return max(1, room - sum(each.nbytes for each in shards) - optimizer.state)
