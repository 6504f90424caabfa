"""Serves the model's calls inside its own `generate`.

The loop stays transformers' own, and its processors, sampling and stopping see every row as they always do. Beneath
it, the first call prefills each distinct prefix once, and later ones run only the unfinished rows.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from trainboost import PatchRecord
from trainboost_kit.compat.generation import LOGITS_PROCESSORS, STOPPING_CRITERIA
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.compat.trl_rollouts import EPISODES, allow_stop_strings, stop_string_criteria, without_checkpointing
from trainboost_kit.contracts.decoding import StepRunner, step_runner
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.threads import PerThread, in_this_thread, lock_of
from trainboost_kit.patching.watchers import find_watched, is_user_code
from trainboost_padding_free.ops.decoding import ATTEND_NEW_TOKENS
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.decoder import PrefixDecoder, cache_of, check_decoding
from trainboost_padding_free.patches.replay import ReplayedSteps
from trainboost_padding_free.patches.sampling import Draw, draws_as_torch
from trainboost_padding_free.patches.turns import LastTurn

_CALLBACKS = ("streamer", "prefix_allowed_tokens_fn")


class GeneratePatch:
    """Takes the place of one model's `generate`."""

    call: "PerThread[_GenerateCall | None]" = PerThread(None)
    stand_in: PerThread[Callable[[dict[str, Any]], Any] | None] = PerThread(None)
    """While an engine calls the model: gives the backbone's output for its arguments, or None to let it run."""
    episodes: PerThread[LastTurn | None] = PerThread(None)
    """While a trainer generates, this takes the place of `_last_turn`."""

    def __init__(self, model: PreTrainedModel, backbone: BackbonePatch, record: PatchRecord) -> None:
        self.model, self.backbone, self.record = model, backbone, record
        self._previous = vars(model).get("generate")
        self._is_checked, self._problem, self._last_turn = False, "", LastTurn(model)
        vars(model).update({"generate": self, STOPPING_CRITERIA: self._stopping_criteria})
        vars(model)[LOGITS_PROCESSORS] = self._logits_processors
        model.register_forward_hook(self._expand_logits, prepend=True)
        backbone.generating = self._run_backbone

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._previous or partial(type(self.model).generate, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processors = (args[2] if len(args) > 2 else kwargs.get("logits_processor")) or ()
        call = _GenerateCall(self, self._unserved_call(args, kwargs), any(map(is_user_code, processors)))
        call.runs_user_code |= any(is_user_code(kwargs.get(name)) for name in _CALLBACKS)
        with in_this_thread(self, "call", call):
            output = self.__wrapped__(*args, **kwargs)
        self.record.count(None if call.decoder else call.reason or "generate didn't call the backbone as expected")
        if call.decoder:
            self.record.backend = ATTEND_NEW_TOKENS.last_backend
            if turn := call.decoder.turn(with_answers=not call.runs_user_code):  # it may have changed the model
                call.last_turn.keep(turn)
        return output

    @property
    def last_turn(self) -> LastTurn:
        return self.episodes or self._last_turn

    def prepare(self, trainer: Any) -> None:
        """An online trainer's turns are kept only until its episodes end, so scoring and training get that memory."""

        def generate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            has_turns = getattr(trainer, "tools", None) or getattr(trainer, "rollout_func", None)
            self._last_turn.take()
            with (
                in_this_thread(self, "episodes", LastTurn(self.model if has_turns else None, is_in_trainer=True)),
                without_checkpointing(trainer) if has_turns else nullcontext(),
            ):
                return stock(*args, **kwargs)

        wrap_method(trainer, EPISODES, generate)
        allow_stop_strings(trainer, self.model)

    def check(self) -> None:
        """Raises `LeaveStock` unless this model decodes as stock does. Every rank gets here at the same call."""
        self.backbone.check()
        if self.backbone.problem is None and not self._is_checked:
            with lock_of(self.backbone.module).exclusive():
                try:
                    check_decoding(self.backbone)
                except LeaveStock as reason:
                    self._problem = str(reason)
                self._is_checked = True
        if problem := self.backbone.problem or self._problem:
            raise LeaveStock(problem)

    def _logits_processors(self, *args: Any, **kwargs: Any) -> Any:
        processors = getattr(type(self.model), LOGITS_PROCESSORS)(self.model, *args, **kwargs)
        if self.call and str(kwargs.get("device")) == "cpu":
            self.call.cpu_processors = processors
        return processors

    def _stopping_criteria(
        self, generation_config: GenerationConfig, stopping_criteria: Any, tokenizer: Any = None
    ) -> Any:
        strings, stock = generation_config.stop_strings, getattr(type(self.model), STOPPING_CRITERIA)
        if strings and tokenizer is not None and StopStringCriteria not in map(type, given := stopping_criteria or ()):
            stopping_criteria, strings = [*given, stop_string_criteria(tokenizer, strings)], None
        with replacing(generation_config, "stop_strings", strings):
            criteria = stock(self.model, generation_config, stopping_criteria, tokenizer)
        return self.call.watch_stopping(criteria, generation_config) if self.call else criteria

    def _run_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.call:  # a training pass may need the memory
            self._last_turn.take()
        if self.stand_in:
            return self.stand_in(dict(zip(("input_ids",), args, strict=False)) | kwargs)
        return self.call.run_backbone(args, kwargs) if self.call else None

    def _expand_logits(self, model: nn.Module, args: Any, output: Any) -> None:
        if self.call:
            self.call.expand_logits(output)

    def _unserved_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if len(args) > 4 or kwargs.get("custom_generate") is not None or kwargs.get("assistant_model") is not None:
            return "the decoding method is neither greedy nor sampling"
        if cache_of(kwargs) is not None:
            return "the caller passes its own cache"
        return self.fallback_reason()

    def fallback_reason(self) -> str | None:
        """Why no call is served now."""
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
        self.patch, self.reason, self.last_turn = patch, reason, patch.last_turn
        self._keeps_finished = keeps_finished
        """Whether the user's code sees the logits of finished rows."""
        self.decoder: PrefixDecoder | None = None
        self.finished = _FinishedRows()
        self._max_length: int | None = None
        """Set only between the building of the stopping criteria and the prefill."""
        self.cpu_processors: list[Any] | None = None
        self._cache: Any = None
        self._rows: Tensor | None = None
        self.runs_user_code = keeps_finished
        """Between the steps."""
        is_hybrid = bool(patch.backbone.support.recurrent_layers)
        obstacle = "recurrent layers carry their state in new tensors" if is_hybrid else None
        self._runner = step_runner(patch.backbone.module, obstacle) or (StepRunner() if is_hybrid else None)

    def watch_stopping(self, criteria: StoppingCriteriaList, generation_config: GenerationConfig) -> Any:
        self.reason = self.reason or _unserved_setting(generation_config)
        if self.reason:
            self.last_turn.take()
            return criteria
        self._max_length = generation_config.max_length
        if generation_config.do_sample and self.cpu_processors is not None and draws_as_torch():
            self.cpu_processors.append(Draw())
            generation_config.do_sample = False  # this call's own copy
        self.runs_user_code |= any(map(is_user_code, criteria)) or self.patch.backbone.always_unpad
        # With no end token, stock goes on writing real tokens into the rows that have stopped.
        pads_finished = any(hasattr(each, "eos_token_id") for each in criteria)
        return _WatchedCriteria(criteria, self.finished) if pads_finished and not self._keeps_finished else criteria

    def run_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None for a call that must run stock, such as one that a logits processor makes."""
        kwargs = dict(zip(("input_ids",), args, strict=False)) | kwargs
        max_length, self._max_length = self._max_length, None
        if max_length is not None and len(args) < 2:
            try:
                self.patch.check()
                runner = self._runner or ReplayedSteps(self.patch.model, self.runs_user_code)
                self.decoder = PrefixDecoder(self.patch.backbone, kwargs, max_length, runner, self.last_turn)
            except LeaveStock as reason:
                self.reason = str(reason)
                self.last_turn.take()
                return None
            self._cache = cache_of(kwargs)
            output, self._rows = self.decoder.prefill()
        elif self.decoder is not None and cache_of(kwargs) is self._cache:
            output, self._rows = self.decoder.step(kwargs["input_ids"][:, -1:], self.finished.read())
        else:
            return None
        return output

    def expand_logits(self, output: Any) -> None:
        """To all rows. A finished row gets another's logits, and the loop then replaces its token by padding."""
        rows, self._rows = self._rows, None
        if rows is not None:
            output.logits = output.logits.index_select(0, rows.to(output.logits.device))


class _FinishedRows:
    """Brings the mask of the rows that have stopped to the host, and never waits for it."""

    def __init__(self) -> None:
        self._on_device: Tensor | None = None
        self._on_host: NDArray[np.bool_] | None = None
        self._on_its_way: tuple[Tensor, torch.Event] | None = None

    def add(self, stopped: Tensor) -> None:
        self._on_device = stopped.bool() if self._on_device is None else self._on_device | stopped.bool()
        if stopped.is_cpu:
            self._on_host = self._on_device.numpy()
        elif self._on_its_way is None:  # if each copy replaced the last, a host that runs ahead would never read one
            pinned = self._on_device.to("cpu", non_blocking=True)
            self._on_its_way = pinned, torch.accelerator.current_stream(stopped.device).record_event()

    def read(self) -> NDArray[np.bool_] | None:
        """The last mask to arrive. It is the newest, unless transformers' loop defers its own stopping check."""
        if self._on_its_way is not None and self._on_its_way[1].query():
            self._on_host, self._on_its_way = self._on_its_way[0].numpy(), None
        return self._on_host


class _WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, finished: _FinishedRows) -> None:
        super().__init__(criteria)
        self._finished = finished

    def __call__(self, *args: Any, **kwargs: Any) -> torch.BoolTensor:
        stopped = super().__call__(*args, **kwargs)
        self._finished.add(stopped)
        return stopped


def _unserved_setting(config: GenerationConfig) -> str | None:
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return "the decoding method is neither greedy nor sampling"
    if config.use_cache is False or config.cache_implementation not in (None, "dynamic"):
        return "the caller asks for another kind of cache, or none"
    if config.return_dict_in_generate:
        return "return_dict_in_generate must give stock's cache"
    return "the caller asks for prefill_chunk_size" if config.prefill_chunk_size else None
