"""Decides, for each call of a model, what the plugins may skip because the caller (the "reader") won't read it.

- A stock trainer's loss is known, so all that it doesn't read is skipped.
- A caller who passes labels, and has read only `.loss` so far, gets what was skipped as lazy outputs.
- For any other caller, every output is computed as in stock.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.transformers import CHECKPOINT_FUNCTION, LOSS_FUNCTION
from trainboost_kit.contracts.context import FlatBatch
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.models.structure import backbone_name
from trainboost_kit.outputs.replay import Replay, Skipped
from trainboost_kit.outputs.snapshot import ModelParts, Snapshot
from trainboost_kit.patching import watchers
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.state import ModuleState, current_state
from trainboost_kit.patching.threads import THREAD, PerThread, in_this_thread, lock_of

_READERS = "_trainboost_readers"


class Reason(NamedTuple):
    """Why work can't be skipped, and how the user gets the speed back."""

    cause: str
    cure: str = ""


_NO_LABELS = Reason("a call without labels returns every position", "pass labels and read only .loss")
_WAS_READ = Reason("your code reads more than the loss", "read only .loss")
_ASKED = Reason("the call asks for hidden states or a cache", "don't ask for them")
_OWN_FORWARD = Reason("the model has a forward or loss function of its own", "use the stock one")
_SHARDED = Reason("one rank alone can't compute an output later", "use the trainer's own compute_loss")
_GLOBAL_HOOK = Reason("a global hook runs on every module", "remove it when you don't need it")
_NEW_HOOK = Reason("the model has a new pre-hook")


@dataclass
class Call:
    """One call of a model. It belongs to the thread that makes it."""

    readers: "weakref.ref[Readers]"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_known: bool = False
    """Whether the caller is known to read only the loss, the scores, or the positions that predict a label."""
    reason: Reason | None = None
    """Why every output must be computed now, if it must."""
    wants_states: bool = False
    is_direct: bool = False
    """Whether it is a call of the backbone alone."""
    is_replay: bool = False
    """Whether it computes a lazy output, for which the backbone must run stock."""
    model_state: ModuleState | None = None
    """As the backbone found it."""
    scoring: Any = None
    """What a fused head keeps for this call, if it serves it."""
    flat: FlatBatch | None = None
    """Set before the layers run, if the head is to get a flat batch."""
    skipped: Skipped = field(default_factory=Skipped)
    wants_tuple: bool = False
    has_reached_backbone: bool = False
    states: Any = None
    """The backbone's output, for a replay."""


class Readers:
    """Tracks who reads one model's outputs. All plugins share it."""

    trusted_batch = PerThread[Mapping[str, Any] | None](None)
    """While a stock loss runs: its batch, with the labels that it may not pass to the model."""
    other_ranks_watcher = PerThread[Reason | None](None)
    """Set if another rank has user code inside its model: ranks that share a batch must give it one shape."""
    predict_flat: Callable[[Call, dict[str, Any]], FlatBatch | None] | None = None
    """From a plugin that flattens batches: what `Call.flat` will be, given the backbone's keywords."""
    other_cure = ""
    """A sentence that a plugin adds to each warning."""

    @classmethod
    def of(cls, model: nn.Module) -> "Readers":
        return readers_of(model) or cls(model)

    def __init__(self, model: Any) -> None:
        self._model, self._backbone = model, model.get_submodule(backbone_name(model) or "")
        self.is_classifier = model.get_output_embeddings() is None
        """Whether its head is known to read one token of each row."""
        self._warned: set[Reason] = set()
        self._has_deferred = False
        # The grad modes in which a lazy output was read. A read in evaluation must not slow training.
        self._read: set[bool] = set()
        vars(model)[_READERS] = self
        model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        model.register_forward_hook(self._after, always_call=True)
        self._backbone.register_forward_hook(self._keep_states)
        watchers.move_hooks_outside(model)

    @property
    def call(self) -> Call | None:
        """The model's call that is under way in this thread."""
        return next((each for each in THREAD.calls if each.readers() is self), None)

    def model_state(self) -> ModuleState:
        return current_state(self._model)

    @contextmanager
    def trusting(self, batch: Mapping[str, Any] | None) -> Iterator[None]:
        """Declare that the caller reads only the loss, or the positions that predict the labels of `batch`."""
        watchers.move_hooks_outside(self._model)
        with in_this_thread(self, "trusted_batch", batch):
            yield

    def abandon_call(self) -> None:
        """On Ctrl-C, which skips even an `always_call` hook. It frees the call's tensors, and waiting threads."""
        self._end(None)

    def backbone_call(self, kwargs: dict[str, Any]) -> Call:
        """The model's call that is reaching the backbone, or a new `Call` if the backbone is called directly."""
        call = self.call
        if call is None or call.has_reached_backbone:
            is_known = self.trusted_batch is not None
            reason = None if is_known else _NO_LABELS
            return Call(weakref.ref(self), (), {}, is_known, reason, self._wants_states(kwargs), is_direct=True)
        call.has_reached_backbone = not call.is_replay
        return call

    def watcher(self, state: ModuleState | None = None) -> Reason | None:
        """Why tensors inside the model must keep stock's shapes, if the user's code can see them."""
        return (state or self.model_state()).derive(_find_watcher) or self.other_ranks_watcher

    def explain(self, reason: Reason) -> str:
        """Warn, once, of what `reason` costs. Returns its text for the report."""
        if reason.cure and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"trainboost skips less work, because {reason.cause}. That costs the time and memory that stock spends "
                f"on padding, shared prefixes or full logits. To get the speed back, {reason.cure}.{self.other_cure}",
                stacklevel=1,
            )
        return reason.cause

    def _before(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if torch.compiler.is_compiling() and needs_one_graph() else self._begin(args, kwargs)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_known = self.trusted_batch is not None or bool(kwargs.get("fused_lm_head"))
        call = Call(weakref.ref(self), args, kwargs, is_known, wants_states=self._wants_states(kwargs))
        lock_of(self._backbone).enter()
        THREAD.calls = (*self._other_calls(), call)
        call.reason = self._reason(call)
        call.is_known |= self.is_classifier
        if call.reason is None and kwargs.get("return_dict") is False:
            call.kwargs, call.wants_tuple = kwargs | {"return_dict": True}, True
        return args, call.kwargs

    def _other_calls(self) -> tuple[Call, ...]:
        """Of other models, from whose hooks this one is called. A call that Ctrl-C has cut short is dropped here."""
        return tuple(each for each in THREAD.calls if each.readers() not in (self, None))

    def _wants_states(self, kwargs: dict[str, Any]) -> bool:
        asked = kwargs.get("output_hidden_states")  # it may be a layer's index
        return bool(getattr(self._model.config, "output_hidden_states", False)) if asked is None else asked is not False

    def _reason(self, call: Call) -> Reason | None:
        model, kwargs = self._model, call.kwargs
        if not (call.is_known or self.is_classifier) and kwargs.get("labels") is None:
            return _NO_LABELS
        if watchers.move_hooks_outside(model):  # too late for this call
            return _NEW_HOOK
        if watchers.has_global_hook():
            return _GLOBAL_HOOK
        # Bamba's z-loss reads the logits of every position.
        has_own_loss = watchers.is_user_code(getattr(model, LOSS_FUNCTION, None)) or vars(model).get(
            "z_loss_coefficient"
        )
        if watchers.has_user_forward(model) or (has_own_loss and not kwargs.get("fused_lm_head")):
            return _OWN_FORWARD
        if call.is_known:
            return None
        if call.wants_states or kwargs.get("use_cache"):
            return _ASKED
        if self.is_classifier:
            return None
        if torch.is_grad_enabled() in self._read or not model.config.return_dict:
            return _WAS_READ
        if watchers.has_user_hook(self._backbone):
            return self.watcher()
        is_distributed = dist.is_available() and dist.is_initialized()
        return _SHARDED if is_distributed and self.model_state().derive(_needs_all_ranks) else None

    def _keep_states(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if THREAD.calls:
            self._note_states(output)

    @torch.compiler.disable
    def _note_states(self, output: Any) -> None:
        if (call := self.call) is not None and not (call.is_known or call.reason):
            call.states = output

    def _after(self, model: Any, args: Any, output: Any) -> Any:
        return self._end(output) if THREAD.calls else None

    @torch.compiler.disable
    def _end(self, output: Any) -> Any:
        call, THREAD.calls = self.call, self._other_calls()
        try:
            if call is None or output is None or call.kwargs.get("fused_lm_head"):
                return None
            return self._complete(call, output)
        finally:
            lock_of(self._backbone).leave()

    def _complete(self, call: Call, output: Any) -> Any:
        if call.is_known and call.skipped.logits is not None:
            output = replace(output, logits=None)
        elif call.skipped and call.states is not None:
            has_grad, inputs = torch.is_grad_enabled(), (call.args, call.kwargs)
            # A loop that reads outputs after its step does so from step 1, so only that one copies large weights.
            is_first = has_grad and not self._has_deferred and not has_budget(self._model)
            self._has_deferred |= has_grad
            if call.skipped.needs_backbone:
                parts = (call.model_state or self.model_state()).derive(ModelParts)
            else:
                parts = ModelParts(self._model.get_output_embeddings())
            snapshot = Snapshot(parts, call.states[0].device, may_use_host=is_first)
            replaying = partial(self._replaying, has_grad, call.skipped)
            replay = Replay(self._model, self._backbone, inputs, call.states, call.skipped, snapshot, replaying)
            output = replay.complete(output)
        return output.to_tuple() if call.wants_tuple and not isinstance(output, tuple) else output

    @contextmanager
    def _replaying(self, has_grad: bool, skipped: Skipped) -> Iterator[None]:
        self._read.add(has_grad)
        self.explain(_WAS_READ)
        call = Call(weakref.ref(self), (), {}, reason=_WAS_READ, is_replay=True, skipped=skipped)
        with replacing(THREAD, "calls", (call,)):
            yield


def readers_of(model: nn.Module) -> Readers | None:
    return vars(model).get(_READERS)


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """While compiling: whether that is under `fullgraph=True` or torch.export."""
    from trainboost_kit.compat.dynamo import is_tracing_fullgraph

    return torch.compiler.is_exporting() or is_tracing_fullgraph()


def _find_watcher(model: nn.Module) -> Reason | None:
    if watchers.has_global_hook():
        return _GLOBAL_HOOK
    module = watchers.find_watched(watchers.all_modules(model)[1:])
    if module is None:
        return None
    name = next(name for name, each in model.named_modules() if each is module)
    return Reason(f"{name} has a hook or forward of yours", "remove it when you don't need it")


def _needs_all_ranks(model: nn.Module) -> bool:
    """Whether a replay would need every rank. DDP also can't take two passes through a reentrant checkpoint."""
    for module in watchers.all_modules(model):
        members = vars(module)
        if getattr(members.get(CHECKPOINT_FUNCTION), "keywords", {}).get("use_reentrant"):
            return True
        functions = members.get(CALL_OVERRIDE), members.get("forward"), *module._forward_pre_hooks.values()
        names = (type(module).__module__, *(name for each in functions if each for name in watchers.origins(each)))
        if any("distributed" in name or "tensor_parallel" in name or "deepspeed" in name for name in names):
            return True
    return False
