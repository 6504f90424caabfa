"""One streamed model: its patches, and the hooks that hold each call to the budget."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, TrainingArguments

from trainboost import ConfigurationError, PatchRecord, UnsupportedModelError
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.transformers import enable_checkpointing, has_own_adapter
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.placement import Placement, state_placement
from trainboost_kit.contracts.recomputation import stated_budget
from trainboost_kit.host.buffers import pool_buffers
from trainboost_kit.kernels.tensors import uses_int16
from trainboost_kit.models.call_bound import CallBound, CallShape
from trainboost_kit.models.footprint import Footprint
from trainboost_kit.models.optimizer_memory import OptimizerMemory, measure_optimizer
from trainboost_kit.models.structure import decoder_layers
from trainboost_kit.patching.emulation import ScopeHooks
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_streaming.ops.mask import CompactMask
from trainboost_streaming.ops.stored import StoredBytes
from trainboost_streaming.ops.tensor import StreamedTensor
from trainboost_streaming.patches import calls
from trainboost_streaming.patches.attention import compare_with_stock, patch_attention
from trainboost_streaming.patches.budget import Budget, MemoryMeter
from trainboost_streaming.patches.experts import patch_experts
from trainboost_streaming.patches.weights import place_weights, read_adapted_embeddings, streamed_bytes

FULL_FINE_TUNING = (
    "Streamed weights stay in their files, so full fine-tuning is impossible. "
    "Train an adapter: give a PEFT config, or --use_peft."
)

_STREAM = "_trainboost_stream"


class StreamedModel:
    _is_generating = PerThread(False)

    def __init__(
        self, model: PreTrainedModel, meter: MemoryMeter, limit: int | None, resident_layers: int | None
    ) -> None:
        self._model = model
        layers = decoder_layers(model)
        self._layers = list(layers.values())
        # The module that calls the layers.
        self._backbone = backbone = model.get_submodule(".".join(next(iter(layers)).split(".")[:-2]))
        self._is_compared = False
        if resident_layers is not None and resident_layers > len(self._layers):
            raise ConfigurationError(f"resident_layers is {resident_layers}, but the model has {len(self._layers)}.")
        self._reader = place_weights(model, meter.device)
        self._names = {
            each.disk_view.stored: name for name, each in model.named_parameters() if isinstance(each, StreamedTensor)
        }
        self._records = [*map(PatchRecord, ("bounded_attention", "routed_experts", "expert_lora", "cpu_products"))]
        self._attention, experts, lora, products = self._records
        ScopeHooks.add(model, products)
        patch_attention(model, self._attention)
        patch_experts(model, experts, lora)
        self._estimate = CallBound(Footprint(model), holds_scores=bool(self._attention.left))
        required, optional = self._weights_by_priority(resident_layers)
        self._budget = Budget(limit or meter.automatic_limit(), meter, self._reader, required, optional)
        self._budget.expect_products(model.dtype)
        self._requests: dict[int, dict[str, Any]] = {}
        """By thread, the keywords of the model's call, until its backbone starts."""
        self._optimizer: torch.optim.Optimizer | None = None
        self._optimizer_memory, self._largest_batch = OptimizerMemory(), (0, 0)
        pool_buffers(model)
        pool_buffers(backbone)
        model.register_forward_pre_hook(self._note_request, with_kwargs=True)
        backbone.register_forward_pre_hook(self._before_backbone, with_kwargs=True)
        if hasattr(model, "generate"):
            model.generate = partial(self._generate, model.generate)
        model.save_pretrained = self._save_pretrained
        vars(model)[_STREAM] = self
        state_placement(model, Placement(room=self._budget.room))

    def expect_training(self, args: TrainingArguments, optimizer: Any, rows: int, length: int) -> None:
        """Plan for the largest batch, so that a job that won't fit is refused at its first step."""
        self._optimizer, self._largest_batch = optimizer, (rows, length)
        trained = [(each.shape, each.dtype) for each in self._model.parameters() if each.requires_grad]
        self._optimizer_memory = measure_optimizer(args, trained, self._reader.device.type == "cpu")
        self._budget.expect_products(torch.bfloat16 if args.bf16 else self._model.dtype)
        self._budget.start_job()

    def end_evaluation(self) -> None:
        """Its passes may be larger than training's, whose weights can now have that room back."""
        self._budget.start_job()

    def records(self) -> list[PatchRecord]:
        streamed, resident = self._reader.streamed, self._reader.resident
        streamed.patched = [name for stored, name in self._names.items() if stored.resident is None]
        resident.patched = [name for stored, name in self._names.items() if stored.resident is not None]
        return [each for each in (streamed, resident, *self._records) if each.patched or each.left or each.active]

    def _weights_by_priority(self, resident_layers: int | None) -> tuple[list[StoredBytes], list[StoredBytes]]:
        """Weights that must be resident, and those that may be. Experts come last, since a token reads only some."""
        if resident_layers is not None:
            return streamed_bytes(*self._layers[:resident_layers]), []
        weights = streamed_bytes(*self._layers, self._model.get_output_embeddings())
        return [], sorted(weights, key=lambda stored: stored.is_routed)

    @torch.compiler.disable
    def _note_request(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._requests[get_ident()] = dict(kwargs)
        # A merged evaluation answers for the backbone, whose hook then doesn't run. The logits still cover the padding.
        is_answered = getattr(self._backbone, CALL_OVERRIDE) is not None and "logits_to_keep" not in kwargs
        if is_answered and not (torch.is_grad_enabled() or kwargs.get("fused_lm_head")):
            self._before_backbone(self._backbone, args, kwargs)

    @torch.compiler.disable
    def _before_backbone(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        request = self._requests.pop(get_ident(), {})
        call = None if self._is_generating else calls.describe_forward(self._model, request, args, kwargs)
        if call is None:
            return
        trainable = [each for each in self._model.parameters() if each.requires_grad] if torch.is_grad_enabled() else []
        is_training = self._model.training and torch.is_grad_enabled() and request.get("labels") is not None
        if any(isinstance(each, StreamedTensor) for each in trainable) or (is_training and not trainable):
            raise ConfigurationError(FULL_FINE_TUNING)
        if trainable:
            self._plan(partial(self._plan_training, call, trainable))
        else:
            self._plan(lambda: self._budget.plan(self._bound(call), str(call)))

    def _plan(self, plan: Callable[[], None]) -> None:
        """Before the first call runs, attention is compared with stock. If it must stay stock, it needs more room."""
        plan()
        if not self._is_compared:
            self._is_compared, record = True, self._attention
            reads, conversions = (self._reader.streamed, self._reader.resident), CompactMask.conversions
            counts = [each.calls for each in reads]
            compare_with_stock(self._model, self._backbone, record)
            reads[0].calls, reads[1].calls = counts
            self._estimate.holds_scores = bool(record.left)
            self._estimate.has_float_masks = CompactMask.conversions > conversions
            plan()

    def _plan_training(self, call: CallShape, trainable: list[Tensor]) -> None:
        read_adapted_embeddings(self._model)
        recomputes = self._model.training and self._model.supports_gradient_checkpointing
        if recomputes and not all(getattr(layer, "gradient_checkpointing", False) for layer in self._layers):
            enable_checkpointing(self._model, partial(checkpoint, use_reentrant=False))
        call = replace(call, graph="recomputed", caching=0) if recomputes else replace(call, graph="kept")
        rows, length = self._largest_batch
        if rows * length > call.rows * call.length:
            rows, length = (1, rows * length) if call.flattened else (rows, length)
            flattened = call.flattened * length // call.length
            call = replace(call, rows=rows, length=length, scored=length, flattened=flattened)
        size, weights = self._bound(call), sum(each.nbytes for each in trainable)
        if budget := stated_budget(self._model):
            size = min(size, budget + self._bound(replace(call, rows=1, length=1, scored=1, flattened=0)))
        gradients = sum(each.nbytes for each in trainable if each.grad is None)
        if self._optimizer is None:  # a loop of the user's own: room for Adam's first update, after backward
            size = max(size, 3 * weights)
        else:
            state, scratch = self._optimizer_memory
            size = max(size, scratch) + (0 if self._optimizer.state or _is_stateless(self._optimizer) else state)
        self._budget.plan(size + gradients, str(call))

    def _bound(self, call: CallShape) -> int:
        dtype, is_quantized = self._model.dtype, getattr(self._model, "is_quantized", False)
        return self._estimate.bound(call, dtype.itemsize, is_quantized, uses_int16(dtype, self._reader.device))

    def _generate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_generating or (call := calls.describe_generation(self._model, args, kwargs)) is None:
            return stock(*args, **kwargs)
        self._budget.start_job()
        self._plan(lambda: self._budget.plan(self._bound(call), f"{call}, prompt and answer together"))
        try:
            with in_this_thread(self, "_is_generating", True), self._reader.adjusting_threads():
                return stock(*args, **kwargs)
        finally:
            self._budget.start_job()

    def _save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        if not has_own_adapter(self._model):
            raise UnsupportedModelError(
                f"A streamed model's weights are those in {self._model.name_or_path}. Copy that, or save an adapter."
            )
        return type(self._model).save_pretrained(self._model, *args, **kwargs)


def stream_of(model: Model) -> StreamedModel | None:
    return vars(causal_lm(model)).get(_STREAM)


def _is_stateless(optimizer: torch.optim.Optimizer) -> bool:
    """A script may pass its own SGD, whatever the trainer's arguments name."""
    inner = getattr(optimizer, "optimizer", optimizer)
    return isinstance(inner, torch.optim.SGD) and not inner.defaults["momentum"]
