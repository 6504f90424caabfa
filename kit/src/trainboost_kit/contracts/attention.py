"""Gives plugins a model's attention and its masks, without changing its config, which other models may share.

The modules run their own forwards, with transformers' attention interface and mask functions bound to ours. A call
that no plugin wants goes on to the stock functions.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_kit.compat.attention import RenamedConfig
from trainboost_kit.compat.hooks import forward_slot
from trainboost_kit.compat.rebinding import globals_used_by, rebind_all
from trainboost_kit.contracts.context import ForwardContext
from trainboost_kit.patching.patches import LeaveStock, Patch, installed_patch, patch_module

_INTERFACE, _WRAPPER = "ALL_ATTENTION_FUNCTIONS", "_trainboost_attention"
_MAKES_MASK = re.compile(r"_?create_\w*mask\w*")

Names = Callable[[Callable[..., Any]], dict[str, Any]]
"""Gives the globals to bind in a function."""
MaskChoice = Callable[[Any], str | None]
"""Given a config, the name in transformers' mask interface to use for this call in place of the config's, if any."""


class AttentionWrapper(Protocol):
    def __call__(self, name: str, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives what `stock(module, *args, **kwargs)` would, which is the implementation of that `name`."""


def route_attention(model: nn.Module, attentions: Mapping[str, nn.Module], choice: MaskChoice) -> list[Patch]:
    """Patch these modules of `model`, by name, and those around them that make masks. Raises `LeaveStock`."""
    owners = {"", *(name[:at] for name in attentions for at, letter in enumerate(name) if letter == ".")}
    makers = [*filter(MaskRouting.matches, map(model.get_submodule, sorted(owners)))]
    record = PatchRecord("attention")
    layers: list[Patch] = [patch_module(each, AttentionRouting, record) for each in attentions.values()]
    masks = [patch_module(each, MaskRouting, record) for each in makers]
    for patch in masks:
        patch.choices += [] if choice in patch.choices else [choice]
    return [*layers, *masks]


def wrap_attention(module: nn.Module, wrapper: AttentionWrapper) -> None:
    """`wrapper` gets this routed module's calls that have no `ForwardContext`."""
    vars(module)[_WRAPPER] = wrapper


def routed_globals(forward: Callable[..., Any]) -> dict[str, Any]:
    """What a patch that replaces an attention module's forward must bind in it."""
    return {name: _Router(each) for name, each in globals_used_by(forward).items() if name == _INTERFACE}


def routed_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's own forward with routed masks, and with no hook or other patch."""
    return installed_patch(module, MaskRouting) or partial(type(module).forward, module)


def other_forwards(patches: list[Any]) -> tuple[int, ...]:
    """The `id` of each forward that has come since `route_attention` gave these patches, and may pass them by."""
    found = []
    for patch in patches:
        forward, source = getattr(patch.module, forward_slot(patch.module)), type(patch.module).forward
        if not _is_patch(inspect.unwrap(forward, stop=_is_patch)):
            found.append(id(getattr(forward, "__func__", forward)))
        if source is not patch.rebound.source:
            found.append(id(source))
    return tuple(found)


def _is_patch(forward: Any) -> bool:
    return isinstance(getattr(forward, "__self__", None), Patch)


class _Rebound:
    """A class's method, with some of its globals bound."""

    def __init__(self, kind: Any, names: Names, method: str = "forward") -> None:
        self._arguments, self.source = (kind, names, method), getattr(kind, method)
        try:
            self.eager = rebind_all(self.source, names(self.source))
            self.traceable = rebind_all(self.source, names(self.source), traceable=True)
        except TypeError as error:
            raise LeaveStock(str(error)) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebound, self._arguments  # a rebound function can't be pickled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.traceable if torch.compiler.is_compiling() else self.eager)(*args, **kwargs)


@cache  # so that torch.compile sees the same code in each layer
def _attention_forward(kind: type, forward: Callable[..., Any]) -> _Rebound:
    return _Rebound(kind, routed_globals)


class AttentionRouting(Patch):
    """A patch beneath this one binds `routed_globals` itself."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        kind: Any = type(module)
        self.rebound = _attention_forward(kind, kind.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None or type(self.module).forward is not self.rebound.source:
            return self.stock(*args, **kwargs)
        return self.rebound(self.module, *args, **kwargs)


class _Router:
    """Stands in for transformers' attention interface."""

    def __init__(self, interface: Any) -> None:
        self._interface = interface

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_attend, name, self._interface.get_interface(name, default))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_attend, name, self._interface[name])

    def __contains__(self, name: str) -> bool:
        return name in self._interface

    def __getattr__(self, name: str) -> Any:
        return getattr(self._interface, name)


def _attend(name: str, stock: Callable[..., Any], module: Any, /, *args: Tensor, **kwargs: Any) -> Any:
    mask: Any = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    if type(mask) is ForwardContext:
        return mask.attend(name, module, *args, **kwargs)
    wrapper = module.__dict__.get(_WRAPPER)
    return stock(module, *args, **kwargs) if wrapper is None else wrapper(name, stock, module, *args, **kwargs)


class MaskRouting(Patch):
    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return bool(_mask_functions(type(module).forward) or _mask_methods(type(module)))

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self.choices: list[MaskChoice] = []
        self.rebound = _Rebound(type(module), self._routed_masks)
        for name in _mask_methods(type(module)):
            vars(module)[name] = partial(_Rebound(type(module), self._routed_masks, name), module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.module).forward is not self.rebound.source:
            return self.stock(*args, **kwargs)
        return self.rebound(self.module, *args, **kwargs)

    def _routed_masks(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: partial(self._make_mask, each) for name, each in _mask_functions(function).items()}

    def _make_mask(self, stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        for choice in self.choices:
            if (name := choice(config)) is not None:
                return stock(RenamedConfig(config, name), *args, **kwargs)
        return stock(config, *args, **kwargs)


def _mask_functions(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that it calls, such as `create_causal_mask`, whose first argument is the config."""
    inner = inspect.unwrap(function)
    used = {name: inner.__globals__[name] for name in _mask_names(inner.__code__) if name in inner.__globals__}
    return {name: each for name, each in used.items() if [*inspect.signature(each).parameters][:1] == ["config"]}


def _mask_methods(kind: Any) -> list[str]:
    """BERT's forward leaves its masks to a method."""
    names = _mask_names(inspect.unwrap(kind.forward).__code__)
    methods = {name: inspect.getattr_static(kind, name, None) for name in names}
    return [name for name, each in methods.items() if inspect.isfunction(each) and _mask_functions(each)]


def _mask_names(code: CodeType) -> Iterator[str]:
    yield from filter(_MAKES_MASK.fullmatch, code.co_names)
    for constant in code.co_consts:  # some models make each kind of mask in a lambda
        if isinstance(constant, CodeType):
            yield from _mask_names(constant)


def applies_softcap(name: str) -> bool:
    """Whether this implementation soft-caps scores. Older transformers let SDPA ignore a cap; newer ones refuse it."""
    return name != "sdpa"
