"""Sends each call of an encoder or an encoder-decoder its way: unpadded, if nobody can tell, or else stock."""

import inspect
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers import MODEL_FOR_MASKED_LM_MAPPING, Cache, PreTrainedConfig, PreTrainedModel

from trainboost import PatchRecord
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.outputs.readers import Call, Readers
from trainboost_kit.patching.patches import LeaveStock, Patch, installed_patch
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.state import ModuleState
from trainboost_kit.patching.threads import lock_of
from trainboost_padding_free.layout import Layout, keep_first
from trainboost_padding_free.ops.attention import backends_that_ran
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.batch import to_host
from trainboost_padding_free.patches.encoder_check import CONSTANT_HEAD, Findings, compare_with_stock
from trainboost_padding_free.patches.twins import Parts, UnpaddedPass, find_parts, twin, with_parts, with_states
from trainboost_padding_free.spans import Indices

Arguments = dict[str, Any]

_KNOWN = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "labels"}
_KNOWN |= {"decoder_input_ids", "decoder_attention_mask", "num_items_in_batch"}
_MIN_SAVING = 0.02
_LONG_ROW = 128  # from here, training gains from our attention even with no padding
_MIN_GPU_WORK = 1 << 34  # skipped multiplications in a layer; fewer may not pay for the added launches


def has_encoder(model: PreTrainedModel) -> bool:
    config = model.config
    is_decoder = getattr(config, "is_decoder", False) or model.can_generate()
    is_encoder = not is_decoder and type(config) in MODEL_FOR_MASKED_LM_MAPPING
    return is_encoder or config.is_encoder_decoder


class EncoderPatch(Patch):
    """The whole model's forward. It keeps nothing of a call, so threads can share it."""

    readers: Readers
    always_unpad = False

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        find_parts(module)
        self._names = [*inspect.signature(self.stock).parameters]
        self._verdict: tuple[Any, Findings | str] = None, ""
        """The modules and config that were last compared with stock, and what they may skip, or why nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # For autocast, accelerate takes this function and binds it to the model.
        patch = self if isinstance(self, Patch) else installed_patch(self, EncoderPatch)
        if torch.compiler.is_compiling():
            patch.record.count("the model is compiled")
            return patch.stock(*args, **kwargs)
        return patch.forward(*args, **kwargs)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            # Stock calls wait too, since another thread's check takes the model out of training mode.
            with lock_of(self.module).shared():
                return self._route(args, kwargs)
        except KeyboardInterrupt:
            self.readers.abandon_call()
            raise

    def _route(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        call, model = self.readers.call, self.module
        if call is not None and call.is_replay and call.skipped.replayed is not None:
            return type(model).forward(call.skipped.replayed(), *args, **kwargs)
        named = dict(zip(self._names, args, strict=False)) | kwargs
        has_loss = _is_training(model) or named.get("labels") is not None
        if call is not None and not call.is_replay and (has_loss or model.get_output_embeddings() is None):
            try:
                return self._run_unpadded(call, named)
            except LeaveStock as reason:
                self.record.count(str(reason))
        return self.stock(*args, **kwargs)

    def _run_unpadded(self, call: Call, kwargs: Arguments) -> Any:
        model = self.module
        _check_options(kwargs, call, model.config)
        call.model_state = state = self.readers.model_state()
        if watcher := self.readers.watcher(state):
            raise LeaveStock(self.readers.explain(watcher))
        parts, findings = self._check(state)
        # Under label smoothing, the trainer keeps the labels from the model.
        labels = (kwargs if kwargs.get("labels") is not None else self.readers.trusted_batch or {}).get("labels")
        # Outside training, a caller who passes labels usually wants the logits too.
        is_read = call.reason is not None or labels is None or not (call.is_known or torch.is_grad_enabled())
        if findings.gaps and is_read and not self.always_unpad:
            reason = call.reason if _is_training(model) else None
            raise LeaveStock(self.readers.explain(reason) if reason else "the call returns every position")
        unpadded = self._plan(parts, findings, kwargs, labels if findings.has_token_labels else None, is_read)
        may_be_read_later = findings.gaps and not (is_read or call.is_known)
        trace = _Trace(model, parts) if may_be_read_later else None
        if trace:
            unpadded.on_layer = trace.add
        elif model.config.is_encoder_decoder:
            kwargs["use_cache"] = False
        with planned(state):
            output = unpadded.run(model, kwargs)
        if unpadded.labelled is not None:
            call.skipped.logits = tuple(kwargs["labels"].shape)
        if trace:
            call.states, call.skipped.fields, call.skipped.replayed = output, findings.gaps, trace.replayed
            call.skipped.cache = any(isinstance(each, Cache) for each in output.values())
        self.record.count()
        self.record.backend = ", ".join(sorted(set().union(*map(backends_that_ran, unpadded.spans.values()))))
        return output

    def _check(self, state: ModuleState) -> tuple[Parts, Findings]:
        """The comparison runs on the first batch, when the weights are on their device and adapters are in place."""
        if state.derive(checks.adapts_row_by_row):
            raise LeaveStock("the adapters differ from row to row")
        if not (parts := state.derive(find_parts)).may_be_copied:
            raise LeaveStock("its layers are compiled, sharded or offloaded")
        # A classifier sets its own `problem_type` on its first batch.
        key = [*map(type, state.modules)], repr(vars(self.module.config) | {"problem_type": None})
        compared, verdict = self._verdict
        if compared != key:
            try:
                verdict = compare_with_stock(self.module, parts)
            except LeaveStock as reason:
                verdict = str(reason)
            if verdict != CONSTANT_HEAD:  # which the first update may end
                self._verdict = key, verdict
        if isinstance(verdict, str):
            raise LeaveStock(verdict)
        return parts, verdict

    def _plan(self, parts: Parts, findings: Findings, kwargs: Arguments, labels: Any, is_read: bool) -> UnpaddedPass:
        """`labels` has one for each token, or is None. With `is_read`, the caller may read any real token's output."""
        model, is_paired = self.module, self.module.config.is_encoder_decoder
        inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
        mask, decoder_mask = kwargs.get("attention_mask"), kwargs.get("decoder_attention_mask")
        if inputs is None or inputs.ndim != 2 + inputs.is_floating_point() or not inputs.numel():
            raise LeaveStock("the batch has no rows of tokens")
        shape = target_shape = inputs.shape[:2]
        if is_paired:
            target_shape = next(x.shape for x in (kwargs.get("decoder_input_ids"), labels, inputs) if x is not None)[:2]
        pairs = (mask, shape), (decoder_mask, target_shape), (labels, target_shape)
        if any(each is not None and each.shape != wanted for each, wanted in pairs) or not all(target_shape):
            raise LeaveStock("a mask or the labels are not one number for each token")
        marks = [None if x is None else x != no for x, no in ((mask, 0), (decoder_mask, 0), (labels, IGNORE_INDEX))]
        real, decoder_real, labelled = (None if x is None else x > 0 for x in to_host(marks, inputs.device))

        lengths = _source_lengths(np.ones(shape, bool) if real is None else real, None if is_paired else labelled)
        unpadded = UnpaddedPass(parts, keep_first(lengths, shape[1], inputs.device))
        if is_paired:
            if kwargs.get("decoder_input_ids") is None and not findings.only_shifts_labels:
                labelled = None  # the model needs all of its labels, to make the decoder's inputs
            read = np.ones(target_shape, bool) if labelled is None or is_read else labelled
            unpadded.target = keep_first(_target_lengths(read, decoder_real), target_shape[1], inputs.device)
        _check_saving(unpadded, _is_training(model))
        is_recomputed = any(each.training and getattr(each, "gradient_checkpointing", False) for each in parts.layers)
        if findings.reads_first_token and not is_recomputed:
            unpadded.first = keep_first(np.ones_like(lengths), shape[1], inputs.device)
        has_own_loss = kwargs.get("labels") is not None and not is_read
        if findings.scores_labels_alone and has_own_loss and labelled is not None and labelled.any():
            unpadded.labelled = torch.from_numpy(np.flatnonzero(labelled)).to(inputs.device, non_blocking=True)
        return unpadded


def _is_training(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()


def _check_options(kwargs: Arguments, call: Call, config: PreTrainedConfig) -> None:
    if torch.jit.is_tracing() or is_in_functorch():  # type: ignore[attr-defined]
        raise LeaveStock("torch.jit.trace and torch.func can't follow each batch's padding")
    plain = bool | int | float | str | None
    if unknown := [name for name, value in kwargs.items() if name not in _KNOWN and not isinstance(value, plain)]:
        raise LeaveStock(f"the batch has {unknown[0]}")
    if call.wants_states or kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
        raise LeaveStock("the caller asks for hidden states or attention weights")
    if kwargs.get("use_cache") and config.is_encoder_decoder:
        raise LeaveStock("the caller asks for a cache")
    if not all(isinstance(kwargs.get(name), Tensor | None) for name in _KNOWN - {"num_items_in_batch"}):
        raise LeaveStock("an input is not a tensor")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise LeaveStock("a CUDA graph of the whole model can't follow each batch's documents")


def _source_lengths(real: NDArray[np.bool_], labelled: NDArray[np.bool_] | None) -> Indices:
    """A row is cut only if it is tokens and then unlabelled padding. Any other keeps all of its positions."""
    lengths, width = real.sum(1), real.shape[1]
    beyond = np.arange(width) >= lengths[:, None]
    is_needed = (beyond & (real if labelled is None else real | labelled)).any(1)
    return np.where(is_needed | (lengths == 0), width, lengths)


def _target_lengths(read: NDArray[np.bool_], real: NDArray[np.bool_] | None) -> Indices:
    """Up to the last that is read. But a query that may see no key sees all, so a left-padded row stays whole."""
    width = read.shape[1]
    lengths = (read * np.arange(width)).max(1) + 1
    return lengths if real is None else np.where(real[:, 0], lengths, width)


def _check_saving(unpadded: UnpaddedPass, is_training: bool) -> None:
    layouts, source = [each for each in (unpadded.source, unpadded.target) if each is not None], unpadded.source
    total = sum(len(each.places) for each in layouts)
    skipped = total - sum(len(each.sources) for each in layouts)
    if not source.sources.is_cpu:
        if skipped * sum(each.numel() for each in next(iter(unpadded.parts.layers)).parameters()) < _MIN_GPU_WORK:
            raise LeaveStock("the batch has too little padding to gain on a GPU")
    elif skipped < _MIN_SAVING * total and not (is_training and source.shape[1] >= _LONG_ROW):
        raise LeaveStock(f"the batch has under {_MIN_SAVING:.0%} padding")


class _Trace:
    """Each layer's output in one call, and the random state after it, for the outputs that are read later."""

    def __init__(self, model: Any, parts: Parts) -> None:
        self._model, self._parts = model, parts
        self._layers: list[tuple[Layout, Tensor, Callable[[], None]]] = []
        self._rewind = _random_state(model.get_input_embeddings().weight)

    def add(self, layout: Layout, states: Tensor) -> None:
        self._layers.append((layout, states, _random_state(states)))

    def replayed(self) -> Any:
        """A twin that runs stock, in which the call's tokens keep their states and the head its dropout masks."""
        layers = deque(self._layers)

        def run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = layer(*args, **kwargs)
            layout, ours, rewind = layers.popleft()
            rewind()
            stock = output if isinstance(output, Tensor) else output[0]
            return with_states(output, stock.flatten(0, 1).index_copy(0, layout.sources, ours[0]).view_as(stock))

        self._rewind()
        parts = self._parts
        return with_parts(self._model, parts, lambda x: twin(x, run=partial(run, x)) if x in parts.layers else None)


def _random_state(tensor: Tensor) -> Callable[[], None]:
    """Gives a function that puts it back, for the CPU and the tensor's device."""
    on_host, on_device = torch.get_rng_state(), get_device_states(tensor)
    kind = tensor.device.type

    def rewind() -> None:
        torch.set_rng_state(on_host)
        set_device_states(*on_device, device_type=kind)

    return rewind
