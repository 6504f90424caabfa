"""Gives plugins a model's attention and its masks, without changing its config, which other models may share.

The modules run their own forwards, with transformers' attention interface and mask functions bound to ours. A call
that no plugin wants goes on to the stock functions. A replaced forward is reached by name instead.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from trainboost import PatchRecord
from trainboost_kit.compat.attention import RenamedConfig
from trainboost_kit.compat.hooks import forward_slot
from trainboost_kit.compat.rebinding import global_used_by, globals_used_by, rebind_all
from trainboost_kit.compat.transformers import attention_name
from trainboost_kit.contracts.context import ForwardContext, find_context
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.patches import LeaveStock, Patch, installed_patch, patch_module
from trainboost_kit.patching.threads import lock_of

_INTERFACE, _WRAPPER, _ROUTED = "ALL_ATTENTION_FUNCTIONS", "_trainboost_attention", "trainboost_routed"
_MAKES_MASK = re.compile(r"_?create_\w*mask\w*")

Names = Callable[[Callable[..., Any]], dict[str, Any]]
"""Gives the globals to bind in a function."""
MaskChoice = Callable[[Any], str | None]
"""Given a config, the name in transformers' mask interface to use for this call in place of the config's, if any."""


class AttentionWrapper(Protocol):
    def __call__(self, name: str, stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives what `stock(module, *args, **kwargs)` would, which is the implementation of that `name`."""


def route_attention(model: nn.Module, attentions: Mapping[str, nn.Module], choice: MaskChoice) -> list[Any]:
    """Route these modules of `model`, by name, and those around them that make masks. Gives the routes.

    A second call reaches the forwards that were replaced since.
    """
    owners = {"", *(name[:at] for name in attentions for at, letter in enumerate(name) if letter == ".")}
    makers = [*filter(MaskRouting.matches, map(model.get_submodule, sorted(owners)))]
    layers = [_route(each, AttentionRouting) for each in attentions.values()]
    masks = [_route(each, MaskRouting) for each in makers]
    for route in masks:
        route.choices += [] if choice in route.choices else [choice]
    return [*layers, *masks]


def _route(module: nn.Module, kind: type[Patch]) -> Any:
    if isinstance(forward := getattr(module, forward_slot(module)), _RoutingByName):
        return forward
    with suppress(LeaveStock):
        if not other_forwards([patch := patch_module(module, kind, PatchRecord("attention"))]):
            return patch
    return _RoutingByName(module)


def wrap_attention(module: nn.Module, wrapper: AttentionWrapper) -> None:
    """`wrapper` gets this routed module's calls that have no `ForwardContext`."""
    vars(module)[_WRAPPER] = wrapper


def routed_globals(forward: Callable[..., Any]) -> dict[str, Any]:
    """What a patch that replaces an attention module's forward must bind in it."""
    return {name: _Router(each) for name, each in globals_used_by(forward).items() if name == _INTERFACE}


def routed_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's own forward with routed masks, and with no hook or other patch."""
    return installed_patch(module, MaskRouting) or partial(type(module).forward, module)


def stock_attention(name: str, module: nn.Module) -> Any:
    """The function that an attention module runs when its config has this `name`."""
    return ALL_ATTENTION_FUNCTIONS.get(name) or global_used_by(type(module).forward, "eager_attention_forward")


def other_forwards(routes: list[Any]) -> tuple[int, ...]:
    """The `id` of each forward that has come since `route_attention` gave these routes, and may bypass them."""
    found = []
    for route in routes:
        forward, source = getattr(route.module, forward_slot(route.module)), type(route.module).forward
        if forward is route:
            continue
        if not _is_patch(inspect.unwrap(forward, stop=_is_patch)):
            found.append(id(getattr(forward, "__func__", forward)))
        if isinstance(route, AttentionRouting | MaskRouting) and source is not route.rebound.source:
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


def routed_attention(module: nn.Module) -> _Rebound:
    """The forward of an attention module's class, with routed attention. It takes the module first."""
    kind: Any = type(module)
    return _attention_forward(kind, kind.forward)


class AttentionRouting(Patch):
    """A patch beneath this one binds `routed_globals` itself."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self.rebound = routed_attention(module)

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
    if name == _ROUTED:  # a replaced forward has called the one before it
        return stock(module, *args, **kwargs)
    mask: Any = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    if type(mask) is ForwardContext:
        return mask.attend(name, module, *args, **kwargs)
    wrapper = module.__dict__.get(_WRAPPER)
    return stock(module, *args, **kwargs) if wrapper is None else wrapper(name, stock, module, *args, **kwargs)


class _RoutingByName:
    """Goes around a forward whose globals can't be bound, such as one that the user has set.

    For a call, that module alone gets a view of its config that names our function. So threads take turns in it.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.__wrapped__ = module, getattr(module, forward_slot(module))
        self.choices: list[MaskChoice] = []
        """An attention module has none."""
        setattr(module, forward_slot(module), self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self._name(args, kwargs) is None:
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    @torch.compiler.disable
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with lock_of(self.module).exclusive():
            config, name = self.module.config, self._name(args, kwargs)
            is_renamed = name is not None and not isinstance(config, RenamedConfig)
            with replacing(self.module, "config", RenamedConfig(config, name) if is_renamed else config):
                return self.__wrapped__(*args, **kwargs)

    def _name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.choices:
            return _chosen_mask(self.choices, self.module.config.get_text_config())
        return _ROUTED if _WRAPPER in self.module.__dict__ or find_context(args, kwargs) is not None else None


def _attend_by_name(module: Any, *args: Tensor, **kwargs: Any) -> Any:
    name = attention_name(module.config.original)
    return _attend(name, stock_attention(name, module), module, *args, **kwargs)


AttentionInterface.register(_ROUTED, _attend_by_name)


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
        name = _chosen_mask(self.choices, config)
        return stock(config if name is None else RenamedConfig(config, name), *args, **kwargs)


def _chosen_mask(choices: list[MaskChoice], config: Any) -> str | None:
    for choice in choices:
        if (name := choice(config)) is not None:
            return name
    return None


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
