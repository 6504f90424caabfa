"""Outputs that are computed when something first reads them.

They are tensors, and not properties of the output, because DDP and accelerate take every output apart and rebuild it.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from trainboost_kit.compat.torch import disabled_torch_function, make_wrapper_subclass, tree_map_only

_METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "element_size", "stride"}
_METADATA |= {"storage_offset", "requires_grad", "grad_fn", "grad", "retains_grad", "__hash__"}


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class LazyTensor(Tensor):
    """Answers questions about its shape and type, and stays lazy through DDP's `clone` and accelerate's `float`.

    Any other function gets the real tensor in its place, with the real graph.
    """

    compute: Callable[[], Tensor]
    computed: Tensor | None
    link_loss: Callable[[], None] | None = None
    """Makes the call's loss descend from the real tensor, for a reader that wants that tensor's gradient."""
    copies: list["weakref.ref[LazyTensor]"]

    @staticmethod
    def __new__(cls, compute: Callable[[], Tensor], spec: Spec) -> "LazyTensor":
        tensor: LazyTensor = make_wrapper_subclass(cls, spec.shape, dtype=spec.dtype, device=spec.device)
        tensor.compute, tensor.computed, tensor.copies = compute, None, []
        return tensor

    @torch.compiler.disable
    def value(self) -> Tensor:
        if self.computed is None:
            # Use the grad mode of the call that made it, even if this read is under `no_grad`.
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                self.computed = _Join.apply(self.compute(), self) if self.requires_grad else self.compute().detach()
            for copy in (each() for each in self.copies):  # now, before the reader can change it in place
                if copy is not None:
                    copy.value()
        return self.computed

    def value_before_loss(self) -> Tensor:
        value = self.value()
        if self.link_loss is None or not self.requires_grad:
            return value
        self.link_loss()
        return self.compute()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and isinstance(tensor := args[0], LazyTensor) and tensor.computed is None:
            if name in _METADATA or name.lstrip("_").startswith(("is_", "base")):
                return disabled_torch_function(func, types, args, kwargs or {})
            if name in ("clone", "float") and len(args) == 1 and not kwargs:
                return tensor.copy_by(func, torch.float32 if name == "float" else tensor.dtype)
        unwrap = LazyTensor.value_before_loss if name in ("retain_grad", "register_hook", "grad") else LazyTensor.value
        args, kwargs = tree_map_only(LazyTensor, unwrap, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves the few functions, such as `torch.tensor`, that skip `__torch_function__`."""
        args, kwargs = tree_map_only(LazyTensor, lambda each: each.value().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def copy_by(self, func: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        if func is Tensor.float and self.dtype == dtype:
            return self
        (copy,) = lazy_tensors(lambda: [func(self.value())], [Spec(self.shape, dtype, self.device)], [self])
        self.copies.append(weakref.ref(copy))
        return copy


def lazy_tensors(
    compute: Callable[[], Sequence[Tensor]], specs: Sequence[Spec], sources: Sequence[Tensor]
) -> tuple[LazyTensor, ...]:
    """`compute` runs at most once. `sources` are the tensors that its results' gradients reach."""
    return _Defer.apply(cache(compute), specs, *sources)


class _Defer(torch.autograd.Function):
    """Makes the lazy tensors. Its backward runs if one is passed, still lazy, to a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, compute: Any, specs: Sequence[Spec], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.compute, ctx.sources = compute, sources
        return tuple(LazyTensor(lambda at=at: compute()[at], spec) for at, spec in enumerate(specs))  # type: ignore[misc]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = {at: grad for at, grad in enumerate(grads) if grad is not None}
        if not arrived:
            return (None,) * (2 + len(ctx.sources))
        with torch.enable_grad():
            values = [ctx.compute()[at] for at in arrived]
        sources = [each.value() if isinstance(each, LazyTensor) else each for each in ctx.sources]
        found = torch.autograd.grad(values, sources, [*arrived.values()], retain_graph=True, allow_unused=True)
        return None, None, *found


class _Join(torch.autograd.Function):
    """Returns the real tensor. Its backward also visits the nodes that DDP has attached to the lazy one."""

    @staticmethod
    def forward(ctx: Any, real: Tensor, lazy: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return real.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is not None and not ctx.needs_input_grad[0]:
            raise RuntimeError("The weights have changed since the call that made this output, so it has no gradient.")
        return grad, None


def graph_leaves(output: Tensor) -> list[Tensor]:
    """The tensors that `output.backward()` would give a gradient."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


class _LazyMembers:
    """Turns into the real key-value cache when one of a cache's members is first read."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name not in vars(DynamicCache()) | vars(EncoderDecoderCache(DynamicCache(), DynamicCache())):
            raise AttributeError(name)
        self._fill()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._fill()
        return self.__reduce_ex__(protocol)

    def _fill(self) -> None:
        real = self._compute()
        self.__dict__, self.__class__ = vars(real), type(real)


class LazyCache(_LazyMembers, DynamicCache):
    """A decoder's."""


class LazyCaches(_LazyMembers, EncoderDecoderCache):
    """An encoder-decoder's."""
