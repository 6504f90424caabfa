"""Patches module instances, never classes: a second model in the process stays stock."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from trainboost.report import PatchRecord
from trainboost_kit.compat.hooks import HUB_KERNEL, forward_slot
from trainboost_kit.compat.torch import FakeTensor
from trainboost_kit.patching.watchers import has_global_hook

_PATCH = "_trainboost_patch"

# Compiled code can't count, so under torch.compile a call counts once, when it is traced.
torch.compiler.assume_constant_result(PatchRecord.count)


class LeaveStock(Exception):
    """Raised while matching, with the reason why a module keeps its own forward."""


class Patch:
    """One module's new forward. The constructor matches the module, and raises `LeaveStock` if it differs."""

    compiles: ClassVar[bool] = False
    """Whether torch.compile can trace `fallback_reason` and `forward`. If not, it gets the stock code."""
    replaces: ClassVar[bool] = False
    """Whether `forward` does the module's work without calling `stock`. Such a patch goes beneath all others."""
    inner: "Patch | None" = None
    """The patch beneath this one. A later stage's patch goes around an earlier one's."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        self.module: Any = module
        self.record = record

    @property
    def stock(self) -> Callable[..., Any]:
        """What the module would run without this patch."""
        if self.inner is not None:
            return self.inner
        return partial(type(self.module).forward, self.module)  # torch.compile can't trace a new bound method

    __wrapped__ = stock  # so that `inspect.signature` sees the stock arguments

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        """Whether this patch is for modules of this kind. Each is then patched, or reported as left stock."""
        raise NotImplementedError

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        """Why this call must fall back to the stock forward, or None."""
        if kwargs or len(args) != 1 or not is_plain_tensor(args[0]):
            return "the call has arguments that the patch doesn't know"
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return "torch.jit.trace can't record our kernels"
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self.compiles:
            return self.stock(*args, **kwargs)
        reason = self.fallback_reason(*args, **kwargs)
        self.record.count(reason)
        return self.stock(*args, **kwargs) if reason else self.forward(*args, **kwargs)


AnyPatch = TypeVar("AnyPatch", bound=Patch)


def apply_patch(model: nn.Module, patch: type[Patch], record: PatchRecord, skip: nn.Module | None = None) -> None:
    """Patch each matching module, and note the others in `record`. A second call patches only what is new."""
    record.patched.clear()
    record.left.clear()
    for name, module in model.named_modules():
        if module is skip or not patch.matches(module):
            continue
        try:
            patch_module(module, patch, record)
        except LeaveStock as reason:
            record.left[name] = str(reason)
            continue
        record.patched.append(name)
        if hasattr(module, "kernel_layer_name"):
            _RestoreHook.of(model).modules[name] = module


def patch_module(module: nn.Module, patch: type[AnyPatch], record: PatchRecord) -> AnyPatch:
    """Give `module` a `patch` that counts in `record`, unless it has one of that kind. Raises `LeaveStock`."""
    stack = _stack(installed_patch(module))
    installed = next((each for each in stack if isinstance(each, patch)), None)
    if installed is None:
        is_intact = _has_stock_forward(module) or (stack and _patch_in_slot(module) is stack[0])
        if not is_intact or (patch.replaces and stack and stack[-1].replaces):
            raise LeaveStock("something else has replaced its forward")
        installed = patch(module, record)
        if patch.replaces and stack:
            stack[-1].inner = installed
        else:
            installed.inner = installed_patch(module)
            setattr(module, _PATCH, installed)
    installed.record = record
    _install(module)
    return installed


def installed_patch(module: nn.Module, kind: type[Patch] = Patch) -> Any:
    """The module's outermost patch of this `kind`, or None."""
    patch = module.__dict__.get(_PATCH)
    while patch is not None and not isinstance(patch, kind):
        patch = patch.inner
    return patch


def _stack(patch: Patch | None) -> list[Patch]:
    """This patch, and then those beneath it."""
    return [] if patch is None else [patch, *_stack(patch.inner)]


def _patch_in_slot(module: nn.Module) -> object:
    return getattr(module.__dict__.get(forward_slot(module)), "__self__", None)


def running_patch(module: nn.Module) -> Patch | None:
    """The patch that is this module's `forward` right now, with nothing wrapped around it."""
    forward = module.__dict__.get("forward")
    owner = forward.__self__ if isinstance(forward, MethodType) else None  # torch 2.11 traces `getattr` wrongly here
    return owner if isinstance(owner, Patch) else None


class _RestoreHook:
    """transformers resets the forward of every layer that has a hub kernel on each `train()` and `eval()`.

    This puts the patches back before the backbone runs.
    """

    def __init__(self) -> None:
        self.modules: dict[str, nn.Module] = {}

    @classmethod
    def of(cls, model: nn.Module) -> "_RestoreHook":
        backbone: Any = getattr(model, "base_model", model)
        hook = next((each for each in backbone._forward_pre_hooks.values() if isinstance(each, cls)), None)
        if hook is None:
            backbone.register_forward_pre_hook(hook := cls())
        return hook

    def __call__(self, backbone: nn.Module, args: Any) -> None:
        if not torch.compiler.is_exporting():  # which allows no graph break
            self._restore()

    @torch.compiler.disable
    def _restore(self) -> None:
        for module in self.modules.values():
            if running_patch(module) is None:
                _install(module)


def _install(module: nn.Module) -> None:
    patch, stock = vars(module)[_PATCH], type(module).forward
    if _has_stock_forward(module) or (patch.inner is not None and _patch_in_slot(module) is patch.inner):
        # A method, not the patch itself: torch.compile would guard on its identity, and compile every layer anew.
        setattr(module, forward_slot(module), MethodType(_entry(patch.__class__, stock), patch))


@cache
def _entry(kind: type[Patch], stock: Callable[..., Any]) -> FunctionType:
    """A copy of the patch's `__call__`, in which `inspect.signature` sees the stock arguments."""
    call: Any = kind.__call__
    entry = FunctionType(call.__code__, call.__globals__, "__call__", call.__defaults__, call.__closure__)
    entry.__kwdefaults__, vars(entry)["__wrapped__"] = call.__kwdefaults__, stock
    return entry


def _has_stock_forward(module: nn.Module) -> bool:
    forward = getattr(module, forward_slot(module))
    if not isinstance(forward, MethodType) or isinstance(forward.__self__, Patch):
        return False
    return forward.__func__ is type(module).forward or HUB_KERNEL in vars(module)


def is_plain_tensor(value: object) -> bool:
    """False for sharded and quantised tensor subclasses, whose storage a kernel can't read as values."""
    return type(value) in (Tensor, nn.Parameter, FakeTensor)


def is_plain_linear(module: Any) -> bool:
    """Whether a fused op may use this module's weights in place of calling it."""
    return type(module) is nn.Linear and can_skip(module) and is_plain_tensor(module._parameters.get("weight"))


def can_skip(module: nn.Module) -> bool:
    """Whether a fused op may do the module's work in place of calling it: no hook or wrapper would be skipped."""
    is_unwrapped = "forward" not in module.__dict__ or getattr(running_patch(module), "replaces", False)
    return is_unwrapped and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own) or has_global_hook()


def has_own_forward(module: nn.Module) -> bool:
    """Whether anything, a patch or a wrapper, has given this instance a `forward` of its own."""
    return "forward" in module.__dict__
