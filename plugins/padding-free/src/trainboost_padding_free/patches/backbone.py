"""Flattens a batch on its way into the backbone, and gives the outputs back in the caller's shape.

Under torch.compile the planning stays in Python, and the model's own forward is compiled for the flat batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig

from trainboost import PatchRecord
from trainboost_kit.compat.dynamo import skip
from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.contracts import recurrent
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.outputs.readers import Call, Readers, Reason, needs_one_graph
from trainboost_kit.patching.patches import LeaveStock, Patch
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import backends_that_ran
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.patches import checks, compiling
from trainboost_padding_free.patches.batch import (
    BATCH_ARGUMENTS,
    Batch,
    has_more_than_text,
    is_packed,
    labels_in,
    read_batch,
)
from trainboost_padding_free.patches.interface import DocumentMask, RecomputeHooks, attend_as_stock, attend_by_document
from trainboost_padding_free.patches.last_layer import LastMlp, find_last_mlp
from trainboost_padding_free.patches.planner import Planner


class BackbonePatch(Patch):
    name = ""
    """The backbone's attribute name in the model."""
    readers: Readers
    always_unpad = False
    generating: Callable[[tuple[Any, ...], dict[str, Any]], Any] | None = None
    """Set while `generate` runs. It returns a call's output, or None to leave that call stock."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self._checked = self._checked_packing = False
        self._last_mlp: LastMlp | None = None
        self._scanned_adapters: list[str] | None = None
        self._adapter_layers: list[nn.Module] = []
        self._layers: list[nn.Module] = []
        self.attentions: list[nn.Module] = []
        self.recurrent_layers = checks.recurrent_layers(module)
        self.planner = Planner(module, is_hybrid=bool(self.recurrent_layers))
        self.pictures: Callable[[dict[str, Any], Call], Any] | None = None
        """Runs a call that has more than text, given its arguments and the model's call."""
        self.problem: str | None = None
        try:
            attentions = checks.checked_attention_layers(module)
        except LeaveStock as reason:
            self.problem = str(reason)
            return
        self.attentions = list(attentions.values())
        for attention in self.attentions:
            RecomputeHooks(attention)
        self._last_mlp = find_last_mlp(module, attentions, self.recurrent_layers)

    @property
    def config(self) -> PreTrainedConfig:
        return self.module.config.get_text_config()

    def update_records(self) -> None:
        self.record.left = {self.name: self.problem} if self.problem else {}
        for record in filter(None, (self.record, self.planner.sharing)):
            record.patched = [] if self.problem else [self.name]

    def watcher(self) -> Reason | None:
        return None if self.always_unpad else self.readers.watcher()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._last_mlp is not None:
            self._last_mlp.layout = None
        if self.generating is not None and (output := self.generating(args, kwargs)) is not None:
            return output
        if kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None or len(args) > 1:
            return self.stock(*args, **kwargs)
        if torch.compiler.is_compiling() and needs_one_graph():
            self.record.count("a full graph allows no graph break, which planning a batch needs")
            return self.stock(*args, **kwargs)
        return self._unpadded(args, kwargs, torch.compiler.is_compiling())

    @skip  # `torch.compiler.disable(recursive=False)` would ask the compiler again on every call
    def _unpadded(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool) -> Any:
        """This runs in Python. Of what it calls, torch.compile sees only the model's forward."""
        run, flat, mask = self._enter(args, kwargs, is_compiled)
        if mask is None:
            return run(*args, **kwargs)
        try:
            output = _run_flat(run, flat)
        finally:
            self.leave(mask)
        return self.restore(mask.layout, output)

    @torch.compiler.disable
    def _enter(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> tuple[Any, dict[str, Any], DocumentMask | None]:
        call, kwargs = self.readers.backbone_call(kwargs), dict(zip(("input_ids",), args, strict=False)) | kwargs
        is_training = self.module.training and torch.is_grad_enabled() and not kwargs.get("use_cache")
        is_pooled = self.planner.is_classifier and not call.is_direct
        is_wanted = is_training or is_pooled or call.is_known or labels_in(call.kwargs) is not None
        if not is_wanted or self.readers.is_replaying:
            return self.stock, kwargs, None  # generation and plain inference
        if (pictures := self.pictures) is not None and has_more_than_text(kwargs):
            return lambda *args, **named: pictures(kwargs, call), kwargs, None
        try:
            if (batch := self.batch_to_plan(kwargs, call)) is None:
                return self.stock, kwargs, None
            layout = self.planner.plan(batch, call)
        except LeaveStock as reason:
            self.record.fallbacks[str(reason)] += 1
            return self.stock, kwargs, None
        self.note_skipped(kwargs, call, batch)
        flat = self._flat_arguments(layout, kwargs)
        return self.stock, flat, self.begin(layout, flat, is_compiled)

    def batch_to_plan(self, kwargs: dict[str, Any], call: Call) -> Batch | None:
        """The batch to plan, or None if the model never takes a flat one. Raises `LeaveStock` for this call alone."""
        if dist.is_available() and dist.is_initialized():
            self.check()  # every rank must run it, and reading the batch may raise on only some
        if self.problem is None:
            batch = self._read(kwargs, call)
            self.check()
        if self.problem is not None:
            self._check_packing({**call.kwargs, **kwargs})
            return None
        return batch

    def _read(self, kwargs: dict[str, Any], call: Call) -> Batch:
        # Under label smoothing, the trainer keeps the labels from the model.
        is_smoothed = labels_in(call.kwargs) is None and not call.is_direct
        batch = read_batch(kwargs, (is_smoothed and self.readers.trusted_batch) or call.kwargs, self.config)
        would_skip = batch.padding is not None or self._would_cache(kwargs) or call.wants_states
        reason = self.watcher() or (call.reason if would_skip and not self.always_unpad else None)
        if reason is None:
            return batch
        cause = self.readers.explain(reason)
        if not is_packed(batch):
            raise LeaveStock(cause)
        return batch._replace(keeps_shape=True)  # stock might let its documents attend to each other

    def _would_cache(self, kwargs: dict[str, Any]) -> bool:
        is_checkpointed = getattr(checks.text_model(self.module), "gradient_checkpointing", False)
        if is_checkpointed and self.module.training and torch.is_grad_enabled():
            return False
        return getattr(self.config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]

    def note_skipped(self, kwargs: dict[str, Any], call: Call, batch: Batch) -> None:
        if not self.always_unpad:
            call.skipped.cache, call.skipped.padding = self._would_cache(kwargs), batch.padding

    def begin(self, layout: Layout, flat: dict[str, Any], is_compiled: bool = False) -> DocumentMask:
        """Count a flat call, complete its arguments, and switch the attention until `leave`."""
        self.record.calls += 1
        if self.planner.sharing is not None and layout.spans.shares_keys:
            self.planner.sharing.calls += 1
        compiling.prepare(layout, flat, self._layers, is_compiled)
        flat |= {recurrent.KEYWORD: Segments(layout.spans.previous)} if self.recurrent_layers else {}
        if self._last_mlp is not None and is_compiled:
            self._last_mlp.layout = layout
        return attend_by_document(self.config, layout)

    @torch.compiler.disable
    def leave(self, mask: DocumentMask) -> None:
        attend_as_stock(mask)
        if self._last_mlp is not None:
            self._last_mlp.layout = None

    @torch.compiler.disable
    def restore(self, layout: Layout, output: Any) -> Any:
        self.planner.specs = list(layout.spans.ran) or self.planner.specs
        names = {*self.record.backend.split(", "), *backends_that_ran(layout.spans)}
        self.record.backend = ", ".join(sorted(names - {""}))
        return tree_map_only(Tensor, layout.restore, output)

    def check(self) -> None:
        """Before a flat call. Sets `problem` if the model can never run flat, and raises if only this call can't."""
        is_first = self.problem is None and not self._checked
        if is_first or self.readers.adapters != self._scanned_adapters:
            self._scan_modules()
        if checks.adapts_row_by_row(self._adapter_layers):
            raise LeaveStock("the adapters differ from row to row")
        if is_first:
            self._compare_with_stock()
            self._checked = True

    def run_flat(self, layout: Layout, inputs: dict[str, Tensor], segments: Segments, cache: PrefixCache | None) -> Any:
        """The backbone's flat output, for flat `input_ids` and `position_ids`."""
        mask = attend_by_document(self.config, layout, cache)
        try:
            extra = {recurrent.KEYWORD: segments} if self.recurrent_layers else {}
            output = self.stock(**inputs, **flat_options(inputs["position_ids"]), **extra)
        finally:
            self.leave(mask)
        if not segments.readers.issuperset(map(id, self.recurrent_layers)):
            raise LeaveStock("it doesn't tell its recurrent layers where documents begin")
        return output

    def _scan_modules(self) -> None:
        self._scanned_adapters = self.readers.adapters
        self.planner.dropout_rates = checks.dropout_rates(self.module)
        self._adapter_layers = [module for module in self.module.modules() if "base_layer" in module._modules]
        self._layers = [module for module in self.module.modules() if hasattr(type(module), "gradient_checkpointing")]

    def _compare_with_stock(self) -> None:
        """On the first batch, when the weights are on their device and the adapters are in place."""
        arguments = self.module, self.stock, self._run_check
        try:
            with torch.compiler.set_stance("force_eager"):
                self.planner.shift_limit = checks.compare_with_stock(*arguments)
                if self.recurrent_layers:
                    self.planner.ignores_left_padding = checks.ignores_left_padding(*arguments)
        except LeaveStock as reason:
            self.problem = str(reason)
            self.update_records()

    def _run_check(self, layout: Layout, ids: Tensor, positions: Tensor) -> Any:
        inputs = {"input_ids": layout.flatten(ids), "position_ids": layout.flatten(positions)}
        try:
            output = self.run_flat(layout, inputs, Segments(layout.spans.previous), cache=None)
            return tree_map_only(Tensor, layout.restore, output)
        finally:
            self.planner.specs = list(layout.spans.ran)

    def _check_packing(self, kwargs: dict[str, Any]) -> None:
        positions = kwargs.get("position_ids")
        if not self._checked_packing and positions is not None and positions.ndim == 2:
            mask = kwargs.get("attention_mask")
            restarts = positions[..., 1:] == 0
            if isinstance(mask, Tensor) and mask.shape == positions.shape:
                restarts &= mask[:, 1:] * mask[:, :-1] > 0
            elif mask is not None:  # the caller's own, which may keep documents apart
                return
            if restarts.any():
                checks.refuse_if_documents_mix(self.module, self.stock, kwargs)
                self._checked_packing = True

    def _flat_arguments(self, layout: Layout, kwargs: dict[str, Any]) -> dict[str, Any]:
        flat = {key: value for key, value in kwargs.items() if key not in BATCH_ARGUMENTS} | layout.inputs
        if layout.keeps_shape:
            flat |= {name: kwargs[name] for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None}
            flat["position_ids"] = flat["position_ids"].view(layout.shape)
        elif "input_ids" not in flat:
            flat["inputs_embeds"] = layout.flatten(kwargs["inputs_embeds"])
        elif self.planner.adds_noise():  # NEFTune scales its noise by the padded length
            del flat["input_ids"]
            flat["inputs_embeds"] = layout.flatten(self.module.get_input_embeddings()(kwargs["input_ids"]))
        return flat | flat_options(flat["position_ids"])


def flat_options(positions: Tensor) -> dict[str, Any]:
    # With a mask, transformers doesn't look for packed rows, which would make it wait for the device.
    return {"attention_mask": torch.ones_like(positions, dtype=torch.bool), "use_cache": False}


def _run_flat(stock: Any, flat: dict[str, Any]) -> Any:
    """torch.compile limits each frame's graphs, and transformers' decorators share a frame, so this adds one."""
    return stock(**flat)
