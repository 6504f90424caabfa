"""Decides, for each call of a model, what the plugins may skip because the caller (the "reader") won't read it.

- A stock trainer's loss is known, so all that it doesn't read is skipped.
- A caller who passes labels, and has read only `.loss` so far, gets what was skipped as lazy outputs.
- For any other caller, every output is computed as in stock.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.transformers import CHECKPOINT_FUNCTION, LOSS_FUNCTION
from trainboost_kit.contracts.recomputation import has_budget
from trainboost_kit.models.structure import backbone_name
from trainboost_kit.outputs.replay import Replay, Skipped
from trainboost_kit.patching import watchers
from trainboost_kit.patching.attributes import replacing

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
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_known: bool = False
    """Whether the caller is known to read only the loss, the scores, or the positions that predict a label."""
    reason: Reason | None = None
    """Why every output must be computed now, if it must."""
    wants_states: bool = False
    is_direct: bool = False
    """Whether it is a call of the backbone alone."""
    skipped: Skipped = field(default_factory=Skipped)
    wants_tuple: bool = False
    has_reached_backbone: bool = False
    states: Any = None
    """The backbone's output, for a replay."""


class Readers:
    """Tracks who reads one model's outputs. All plugins share it."""

    call: Call | None = None
    """The model's call that is under way."""
    trusted_batch: Mapping[str, Any] | None = None
    """While a stock loss runs: its batch, with the labels that it may not pass to the model."""
    other_ranks_watcher: Reason | None = None
    """Set if another rank has user code inside its model: ranks that share a batch must give it one shape."""
    other_cure = ""
    """A sentence that a plugin adds to each warning."""
    is_replaying = False
    """Whether a lazy output is being computed, for which the backbone must run stock."""

    @classmethod
    def of(cls, model: nn.Module) -> "Readers":
        return readers_of(model) or cls(model)

    def __init__(self, model: Any) -> None:
        self._model, self._backbone = model, model.get_submodule(str(backbone_name(model)))
        self._is_classifier = model.get_output_embeddings() is None
        self._warned: set[Reason] = set()
        self._has_deferred = False
        # The grad modes in which a lazy output was read. A read in evaluation must not slow training.
        self._read: set[bool] = set()
        vars(model)[_READERS] = self
        model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        model.register_forward_hook(self._after, always_call=True)
        self._backbone.register_forward_hook(self._keep_states)
        watchers.move_hooks_outside(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, call=None, trusted_batch=None)

    @property
    def adapters(self) -> list[str]:
        return list(getattr(self._model, "peft_config", ()))

    @contextmanager
    def trusting(self, batch: Mapping[str, Any] | None) -> Iterator[None]:
        """Declare that the caller reads only the loss, or the positions that predict the labels of `batch`."""
        watchers.move_hooks_outside(self._model)
        with replacing(self, "trusted_batch", batch):
            yield

    def backbone_call(self, kwargs: dict[str, Any]) -> Call:
        """The model's call that is reaching the backbone, or a new `Call` if the backbone is called directly."""
        call = self.call
        if call is None or call.has_reached_backbone:  # Ctrl-C skips even an `always_call` hook
            is_known = self.trusted_batch is not None
            reason = None if is_known else _NO_LABELS
            return Call((), {}, is_known, reason, wants_states=self._wants_states(kwargs), is_direct=True)
        call.has_reached_backbone = True
        return call

    def watcher(self) -> Reason | None:
        """Why tensors inside the model must keep stock's shapes, if the user's code can see them."""
        if watchers.has_global_hook():
            return _GLOBAL_HOOK
        module = watchers.find_watched(watchers.all_modules(self._model)[1:])
        if module is None:
            return self.other_ranks_watcher
        name = next(name for name, each in self._model.named_modules() if each is module)
        return Reason(f"{name} has a hook or forward of yours", "remove it when you don't need it")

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
        call = self.call = Call(args, kwargs, is_known, wants_states=self._wants_states(kwargs))
        call.reason = self._reason(call)
        call.is_known |= self._is_classifier
        if call.reason is None and kwargs.get("return_dict") is False:
            call.kwargs, call.wants_tuple = kwargs | {"return_dict": True}, True
        return args, call.kwargs

    def _wants_states(self, kwargs: dict[str, Any]) -> bool:
        asked = kwargs.get("output_hidden_states")  # it may be a layer's index
        return bool(getattr(self._model.config, "output_hidden_states", False)) if asked is None else asked is not False

    def _reason(self, call: Call) -> Reason | None:
        model, kwargs = self._model, call.kwargs
        if not (call.is_known or self._is_classifier) and kwargs.get("labels") is None:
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
        if self._is_classifier:
            return None
        if torch.is_grad_enabled() in self._read or not model.config.return_dict:
            return _WAS_READ
        if watchers.has_user_hook(self._backbone):
            return self.watcher()
        return _SHARDED if _needs_all_ranks(model) else None

    def _keep_states(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if self.call is not None:
            self._note_states(output)

    @torch.compiler.disable
    def _note_states(self, output: Any) -> None:
        if self.call is not None and not (self.call.is_known or self.call.reason):
            self.call.states = output

    def _after(self, model: Any, args: Any, output: Any) -> Any:
        return None if self.call is None else self._end(output)

    @torch.compiler.disable
    def _end(self, output: Any) -> Any:
        call, self.call = self.call, None
        if call is None or output is None or call.kwargs.get("fused_lm_head"):
            return None
        if call.is_known and call.skipped.logits is not None:
            output = replace(output, logits=None)
        elif call.skipped and call.states is not None:
            has_grad, inputs = torch.is_grad_enabled(), (call.args, call.kwargs)
            # A loop that reads outputs after its step does so from step 1, so only that one copies large weights.
            is_first = has_grad and not self._has_deferred and not has_budget(self._model)
            self._has_deferred |= has_grad
            replaying = partial(self._replaying, has_grad)
            replay = Replay(self._model, self._backbone, inputs, call.states, call.skipped, is_first, replaying)
            output = replay.complete(output)
        return output.to_tuple() if call.wants_tuple and not isinstance(output, tuple) else output

    @contextmanager
    def _replaying(self, has_grad: bool) -> Iterator[None]:
        self._read.add(has_grad)
        self.explain(_WAS_READ)
        with replacing(self, "is_replaying", True):
            yield


def readers_of(model: nn.Module) -> Readers | None:
    return vars(model).get(_READERS)


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """While compiling: whether that is under `fullgraph=True` or torch.export."""
    from trainboost_kit.compat.dynamo import is_tracing_fullgraph

    return torch.compiler.is_exporting() or is_tracing_fullgraph()


def _needs_all_ranks(model: nn.Module) -> bool:
    """Whether a replay would need every rank. DDP also can't take two passes through a reentrant checkpoint."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    for module in watchers.all_modules(model):
        members = vars(module)
        if getattr(members.get(CHECKPOINT_FUNCTION), "keywords", {}).get("use_reentrant"):
            return True
        functions = members.get(CALL_OVERRIDE), members.get("forward"), *module._forward_pre_hooks.values()
        names = (type(module).__module__, *(name for each in functions if each for name in watchers.origins(each)))
        if any("distributed" in name or "tensor_parallel" in name or "deepspeed" in name for name in names):
            return True
    return False
