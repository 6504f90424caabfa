"""Serves the model's calls inside its own `generate`.

The loop stays transformers' own, and its processors, sampling and stopping see every row as they always do. Beneath
it, the first call prefills each distinct prefix once, and later ones run only the unfinished rows.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode

from trainboost import PatchRecord
from trainboost_kit.compat.generation import STOPPING_CRITERIA
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.watchers import find_watched, is_user_code
from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.decoder import PrefixDecoder, cache_of, check_decoding

# Our attention is named in the model's config while a call runs, so two threads must take turns.
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class GeneratePatch:
    """Takes the place of one model's `generate`."""

    def __init__(self, model: PreTrainedModel, backbone: BackbonePatch, record: PatchRecord) -> None:
        self.model, self.backbone, self.record = model, backbone, record
        self._previous = vars(model).get("generate")
        self._is_checked, self._problem = False, ""
        vars(model)["generate"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._previous or partial(type(self.model).generate, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processors = (args[2] if len(args) > 2 else kwargs.get("logits_processor")) or ()
        keeps_finished = any(map(is_user_code, processors))
        call = _GenerateCall(self, self._fallback_reason(args, kwargs), keeps_finished)
        # From the class: a processor may call `generate` again while this call's is in place.
        criteria = partial(call.watch_stopping, getattr(type(self.model), STOPPING_CRITERIA))
        with (
            _LOCKS.setdefault(self.model, threading.RLock()),
            replacing(self.model, STOPPING_CRITERIA, criteria),
            replacing(self.backbone, "generating", call.run_backbone),
            self.model.register_forward_hook(call.expand_logits, prepend=True),
        ):
            output = self.__wrapped__(*args, **kwargs)
        self.record.count(None if call.decoder else call.reason or "generate didn't call the backbone as expected")
        if call.decoder:
            self.record.backend = ATTEND_NEW_TOKENS.last_backend
        call.decoder = None  # frees its cache now, since the criteria and the call form a reference cycle
        return output

    def check(self) -> None:
        """Raises `LeaveStock` unless this model decodes as stock does. Every rank gets here at the same call."""
        self.backbone.check()
        if self.backbone.problem is None and not self._is_checked:
            try:
                check_decoding(self.backbone)
            except LeaveStock as reason:
                self._problem = str(reason)
            self._is_checked = True
        if problem := self.backbone.problem or self._problem:
            raise LeaveStock(problem)

    def _fallback_reason(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if len(args) > 4 or kwargs.get("custom_generate") is not None or kwargs.get("assistant_model") is not None:
            return "the decoding method is neither greedy nor sampling"
        if cache_of(kwargs) is not None:
            return "the caller passes its own cache"
        if watcher := self.backbone.watcher():
            return self.backbone.readers.explain(watcher)
        if not self.backbone.always_unpad and find_watched([self.model]):
            return "the model has a hook or forward of yours"
        modules = self.model.modules()
        if any(getattr(each, CALL_OVERRIDE) or type(each).__name__ == "OptimizedModule" for each in modules):
            return "the model is compiled"
        return None


class _GenerateCall:
    """One call of `generate`."""

    def __init__(self, patch: GeneratePatch, reason: str | None, keeps_finished: bool) -> None:
        self.patch, self.reason = patch, reason
        self._keeps_finished = keeps_finished
        """Whether the user's code sees the logits of finished rows."""
        self.decoder: PrefixDecoder | None = None
        self.finished: Tensor | None = None
        self._max_length: int | None = None
        """Set only between the building of the stopping criteria and the prefill."""
        self._cache: Any = None
        self._rows: Tensor | None = None

    def watch_stopping(self, stock: Any, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
        criteria = stock(self.patch.model, generation_config, *args, **kwargs)
        self.reason = self.reason or _unserved_setting(generation_config)
        if self.reason:
            return criteria
        self._max_length = generation_config.max_length
        # With no end token, stock goes on writing real tokens into the rows that have stopped.
        pads_finished = any(hasattr(each, "eos_token_id") for each in criteria)
        return _WatchedCriteria(criteria, self) if pads_finished and not self._keeps_finished else criteria

    def run_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None for a call that must run stock, such as one that a logits processor makes."""
        kwargs = dict(zip(("input_ids",), args, strict=False)) | kwargs
        max_length, self._max_length = self._max_length, None
        if max_length is not None and len(args) < 2:
            try:
                self.patch.check()
                self.decoder, self._cache = PrefixDecoder(self.patch.backbone, kwargs, max_length), cache_of(kwargs)
            except LeaveStock as reason:
                self.reason = str(reason)
                return None
            output, self._rows = self.decoder.prefill()
        elif self.decoder is not None and cache_of(kwargs) is self._cache:
            finished = None if self.finished is None else self.finished.bool().cpu().numpy()
            output, self._rows = self.decoder.step(kwargs["input_ids"][:, -1:], finished)
        else:
            return None
        return output

    def expand_logits(self, model: nn.Module, args: Any, output: Any) -> None:
        """To all rows. A finished row gets another's logits, and the loop then replaces its token by padding."""
        rows, self._rows = self._rows, None
        if rows is not None:
            output.logits = output.logits.index_select(0, rows.to(output.logits.device))


class _WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, call: _GenerateCall) -> None:
        super().__init__(criteria)
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> torch.BoolTensor:
        stopped, call = super().__call__(*args, **kwargs), self._call
        call.finished = stopped if call.finished is None else call.finished | stopped
        return stopped


def _unserved_setting(config: GenerationConfig) -> str | None:
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return "the decoding method is neither greedy nor sampling"
    if config.use_cache is False or config.cache_implementation not in (None, "dynamic"):
        return "the caller asks for another kind of cache, or none"
    if config.return_dict_in_generate:
        return "return_dict_in_generate must give stock's cache"
    return "the caller asks for prefill_chunk_size" if config.prefill_chunk_size else None
