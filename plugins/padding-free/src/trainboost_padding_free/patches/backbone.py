"""Flattens a batch on its way into the backbone, and gives the outputs back in the caller's shape.

Under torch.compile the planning stays in Python, and the model's own forward is compiled for the flat batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from trainboost import PatchRecord
from trainboost_kit.compat.dynamo import skip
from trainboost_kit.contracts.context import FlatBatch, ForwardContext
from trainboost_kit.contracts.graphs import graphs_of
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.outputs.fields import map_fields, map_tensors
from trainboost_kit.outputs.readers import Call, Readers, Reason, needs_one_graph
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import LeaveStock, Patch
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.state import ModuleState
from trainboost_kit.patching.threads import THREAD, lock_of
from trainboost_kit.patching.watchers import has_user_hook
from trainboost_padding_free.buckets import PlannedCall
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import backends_that_ran
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.batch import (
    BATCH_ARGUMENTS,
    Batch,
    has_more_than_text,
    is_packed,
    labels_in,
    read_batch,
)
from trainboost_padding_free.patches.flat import Cache, complete_inputs, make_context, mark_dynamic, run_in_context
from trainboost_padding_free.patches.planner import Planner
from trainboost_padding_free.patches.support import Support

Arguments = dict[str, Any]


class BackbonePatch(Patch):
    """Sends each call its way. It keeps nothing of a call, so threads can share it."""

    name = ""
    """The backbone's attribute name in the model."""
    readers: Readers
    always_unpad = False
    generating: Callable[[tuple[Any, ...], Arguments], Any] | None = None
    """Gives the output of a call that `generate` makes, or None to leave it to this patch."""
    pictures: Callable[[Arguments, Call], Any] | None = None
    """Runs a call that has more than text, given its arguments and the model's call."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self.planner = Planner(module, is_hybrid=bool(checks.recurrent_layers(module)))
        self.support = Support(self, self.planner)

    @property
    def config(self) -> PreTrainedConfig:
        return self.module.config.get_text_config()

    @property
    def problem(self) -> str | None:
        return self.support.problem

    def update_records(self) -> None:
        self.record.left = {self.name: self.problem} if self.problem else {}
        for record in filter(None, (self.record, self.planner.sharing)):
            record.patched = [] if self.problem else [self.name]

    def watcher(self, state: ModuleState | None = None) -> Reason | None:
        return None if self.always_unpad else self.readers.watcher(state)

    def check(self, state: ModuleState | None = None) -> None:
        problem = self.problem
        self.support.check(state or self.readers.model_state())
        if self.problem != problem:
            self.update_records()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if THREAD.context is not None:
            return self._run_nested(args, kwargs)
        is_stock = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None or len(args) > 1
        if not torch.compiler.is_compiling():
            try:
                if self.generating is not None and (output := self.generating(args, kwargs)) is not None:
                    return output
                return self.stock(*args, **kwargs) if is_stock else self._run_eager(args, kwargs)
            except KeyboardInterrupt:
                self.readers.abandon_call()
                raise
        if is_stock:
            return self.stock(*args, **kwargs)
        if needs_one_graph():
            self.record.count("a full graph allows no graph break, which planning a batch needs")
            return self.stock(*args, **kwargs)
        return self._run_compiled(args, kwargs)

    @torch.compiler.disable
    def _run_nested(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """For a call that a hook makes inside a flat one."""
        with replacing(THREAD, "context", None), replacing(THREAD, "layer_context", None):
            return self(*args, **kwargs)

    @torch.compiler.disable
    def _run_eager(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        with lock_of(self.module).shared():
            named, call, layout = self._plan(args, kwargs)
            if call is None:
                return self.stock(*args, **kwargs)
            if layout is None and self.pictures is not None and has_more_than_text(named):
                return self.pictures(named, call)
            with planned(call.model_state):
                if layout is None:
                    return self.stock(*args, **kwargs)
                inputs = self._flat_arguments(layout, named)
                if (graphs := graphs_of(self.module)) is None or call.model_state is None:
                    return self.restore(layout, self._run_planned(layout, inputs))
                flat = PlannedCall(self._run_planned, layout, inputs, is_hybrid=bool(self.support.recurrent_layers))
                return self.restore(layout, graphs(flat, call.model_state))

    def _run_planned(self, layout: Layout, inputs: Arguments) -> Any:
        self.planner.choose_backends(layout)
        return self.run_flat(layout, inputs, self.support.segments(layout))

    def run_flat(self, layout: Layout, inputs: Arguments, segments: Segments | None, cache: Cache = None) -> Any:
        """The backbone's flat output, for flat inputs. It neither waits for the device nor counts the call."""
        context = make_context(layout, segments if self.support.recurrent_layers else None, cache)
        return run_in_context(self.stock, context, complete_inputs(inputs, context))

    @skip  # `torch.compiler.disable(recursive=False)` would ask the compiler again on every call
    def _run_compiled(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """This runs in Python. Of what it calls, torch.compile sees only the model's forward."""
        forward, flat = self._plan_compiled(args, kwargs)
        if flat is None:
            return forward(*args, **kwargs)
        layout, context, inputs = flat
        return self.restore(layout, run_in_context(forward, context, inputs))

    @torch.compiler.disable
    def _plan_compiled(
        self, args: tuple[Any, ...], kwargs: Arguments
    ) -> tuple[Callable[..., Any], tuple[Layout, ForwardContext, Arguments] | None]:
        named, call, layout = self._plan(args, kwargs)
        if layout is None:
            if call is not None and (pictures := self.pictures) is not None and has_more_than_text(named):
                return lambda *args, **kwargs: pictures(named, call), None
            return self.stock, None
        if graphs := graphs_of(self.module):
            graphs.record.count("the model is compiled")
        self.planner.choose_backends(layout)
        context = make_context(layout, self.support.segments(layout), is_compiled=True)
        inputs = complete_inputs(self._flat_arguments(layout, named), context)
        mark_dynamic(context, inputs)
        return self.stock, (layout, context, inputs)

    def _plan(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Arguments, Call | None, Layout | None]:
        """The arguments by name; the model's call, unless it is plain inference; the layout, if it is flat text."""
        call, kwargs = self.readers.backbone_call(kwargs), dict(zip(("input_ids",), args, strict=False)) | kwargs
        is_training = self.module.training and torch.is_grad_enabled() and not kwargs.get("use_cache")
        is_pooled = self.planner.is_classifier and not call.is_direct
        if call.is_replay or not (is_training or is_pooled or call.is_known or labels_in(call.kwargs) is not None):
            return kwargs, None, None
        call.model_state, layout = self.readers.model_state(), None
        if self.pictures is not None and has_more_than_text(kwargs):
            self._count_without_graphs("the batch has more than text")
        elif (batch := self.batch_to_plan(kwargs, call)) is not None:
            try:
                layout = self.planner.plan(batch, call)
                call.flat = self._flat_batch(layout, call)
                layout.stays_flat = call.flat is not None
            except LeaveStock as reason:
                self._fall_back(reason)
            else:
                self.note_skipped(kwargs, call, batch)
                self.count(layout)
        return kwargs, call, layout

    def predict_flat(self, call: Call, kwargs: Arguments) -> FlatBatch | None:
        """For a call that is about to reach the backbone. It counts nothing."""
        if (
            self.problem
            or call.scoring is None
            or call.reason
            or self.watcher()
            or kwargs.get("past_key_values") is not None
        ):
            return None
        try:
            flat = self._flat_batch(self.planner.plan(self._read(kwargs, call), call), call)
            if flat is not None:
                self.check()
        except LeaveStock:
            return None
        return None if self.problem else flat

    def _flat_batch(self, layout: Layout, call: Call) -> FlatBatch | None:
        """If only a fused head reads the outputs. That adds launches, so copying them out must cost much memory."""
        is_read = call.reason or call.wants_states or has_user_hook(self.module) or not call.kwargs.get("fused_lm_head")
        if is_read or call.scoring is None or not layout.spans.is_mostly_shared:
            return None
        return FlatBatch(layout.spans.queries, layout.places)

    def batch_to_plan(self, kwargs: Arguments, call: Call) -> Batch | None:
        """None if this call must run stock."""
        try:
            if dist.is_available() and dist.is_initialized():
                self.check(call.model_state)  # every rank must run it, and reading the batch may raise on only some
            if self.problem is None:
                batch = self._read(kwargs, call)
                self.check(call.model_state)
        except LeaveStock as reason:
            self._fall_back(reason)
            return None
        if self.problem is None:
            return batch
        self._count_without_graphs(self.problem)
        self.support.check_packing({**call.kwargs, **kwargs})
        return None

    def _fall_back(self, reason: LeaveStock) -> None:
        self.record.count(str(reason))
        self._count_without_graphs(str(reason))

    def _count_without_graphs(self, reason: str) -> None:
        if graphs := graphs_of(self.module):
            graphs.record.count(reason)

    def _read(self, kwargs: Arguments, call: Call) -> Batch:
        # Under label smoothing, the trainer keeps the labels from the model.
        is_smoothed = labels_in(call.kwargs) is None and not call.is_direct
        batch = read_batch(kwargs, (is_smoothed and self.readers.trusted_batch) or call.kwargs, self.config)
        would_skip = call.reason and (batch.padding is not None or self._would_cache(kwargs) or call.wants_states)
        reason = self.watcher(call.model_state) or (call.reason if would_skip and not self.always_unpad else None)
        if reason is None:
            return batch
        cause = self.readers.explain(reason)
        if not is_packed(batch):
            raise LeaveStock(cause)
        return batch._replace(keeps_shape=True)  # stock might let its documents attend to each other

    def _would_cache(self, kwargs: Arguments) -> bool:
        if kwargs.get("use_cache") is False:
            return False
        is_checkpointed = getattr(checks.text_model(self.module), "gradient_checkpointing", False)
        if is_checkpointed and self.module.training and torch.is_grad_enabled():
            return False
        return getattr(self.config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]

    def note_skipped(self, kwargs: Arguments, call: Call, batch: Batch) -> None:
        if not self.always_unpad:
            call.skipped.cache, call.skipped.padding = self._would_cache(kwargs), batch.padding

    def count(self, layout: Layout) -> None:
        self.record.calls += 1
        if self.planner.sharing is not None and layout.spans.shares_keys:
            self.planner.sharing.calls += 1

    @torch.compiler.disable
    def restore(self, layout: Layout, output: Any) -> Any:
        self.planner.note_layers(layout)
        names = {*self.record.backend.split(", "), *backends_that_ran(layout.spans)}
        self.record.backend = ", ".join(sorted(names - {""}))
        if not isinstance(output, ModelOutput):
            return map_tensors(layout.restore, output)
        for name, value in map_fields(layout.restore, output).items():
            output[name] = value
        return output

    def _flat_arguments(self, layout: Layout, kwargs: Arguments) -> Arguments:
        flat = {key: value for key, value in kwargs.items() if key not in BATCH_ARGUMENTS} | layout.inputs
        if layout.keeps_shape:
            flat |= {name: kwargs[name] for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None}
            flat["position_ids"] = flat["position_ids"].view(layout.shape)
        elif "input_ids" not in flat:
            flat["inputs_embeds"] = layout.flatten(kwargs["inputs_embeds"])
        elif self.planner.adds_noise():  # NEFTune scales its noise by the padded length
            del flat["input_ids"]
            flat["inputs_embeds"] = layout.flatten(self.module.get_input_embeddings()(kwargs["input_ids"]))
        return flat
