"""The autograd node of an `Op`. It saves what backward names, and hands autograd the gradients in its own order."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.torch import count_dispatch_modes, is_in_functorch
from trainboost_kit.kernels.library_op import Layouts, laid_out, layout_of
from trainboost_kit.kernels.structures import call_for_each_sample, encode, flatten, match, read, unflatten
from trainboost_kit.kernels.tape import run_taped
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, device_type, without_autocast_on

_Optionals = tuple[Tensor | None, ...]


class Node:
    backward_op: Callable[..., _Optionals] | None = None
    """`laid_out_gradients` as an op, for tracers. A composite backward has none."""

    def __init__(self, name: str, forward: Callable[..., Any], backward: Callable[..., Any], is_static: bool) -> None:
        self._name, self._forward, self._backward, self._is_static = name, forward, backward, is_static
        parameters, names = list(signature(forward).parameters), list(signature(backward).parameters)
        grads = [each for each in names if each.partition("_")[0] in ("grad", "grads")]
        needs = [each for each in names if each.startswith("needs_")]
        kept = [each for each in names if each in parameters and each not in grads]
        self._extras = [each for each in names if each not in grads + kept + needs]
        if names != (order := grads + kept + self._extras + needs):
            raise TypeError(f"The backward of {name} must take its parameters in the order {order}.")
        self.has_saved = "saved" in self._extras
        self._differentiable = None if grads == ["grads"] else len(grads)
        self._needs = [parameters.index(each.removeprefix("needs_")) for each in needs]
        # The arguments that backward names are the node's first inputs, so that they are flattened only once.
        others = [each for each in parameters if each not in kept]
        self._input_names = (*kept, *others)
        self._kept, self._others = list(map(parameters.index, kept)), list(map(parameters.index, others))

        methods = {"forward": staticmethod(self._run_forward), "backward": staticmethod(self._run_backward)}
        function: Any = type(f"trainboost_{name}_", (torch.autograd.Function,), methods)
        # This skips the slow checks that `Function.apply` makes for torch.func.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, args: tuple[Any, ...], named: dict[str, Any], library_op: Any, is_watched: bool) -> Any:
        """Forward runs as `library_op`, if there is one, when a mode watches or any tensor is of a subclass."""
        tensors: list[Tensor] = []
        kept = flatten(tuple, map(args.__getitem__, self._kept), tensors)
        to_save = tensors.copy()
        inputs = kept + flatten(tuple, map(args.__getitem__, self._others), tensors)[1:]
        is_plain = not is_watched and PLAIN_TENSORS.issuperset(map(type, tensors))
        is_taped = is_plain and self._is_static
        return self._apply((None if is_plain else library_op, is_taped, args, named, inputs, kept, to_save), *tensors)

    def _run_forward(self, ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        library_op, ctx.is_taped, args, named, ctx.inputs, ctx.template, to_save = call
        ctx.device_type, ctx.for_backward_op = device_type(args[0]), None
        if ctx.is_taped:
            result = run_taped(ctx.device_type, self._forward, args, tensors, (self._input_names, ctx.inputs))
        elif library_op is None:
            result = without_autocast_on(ctx.device_type, self._forward, args)
        else:
            result = library_op(args)
            if self.backward_op is not None and (inputs := encode(unflatten(ctx.inputs, iter(tensors)))[-1]):
                ctx.for_backward_op = inputs, [layout_of(each) if each.requires_grad else None for each in tensors]
        output, saved = result if self.has_saved else (result, None)

        if self._extras:
            named["output"], named["saved"] = output, saved
            ctx.template += flatten(tuple, map(named.__getitem__, self._extras), to_save)[1:]
        ctx.needs = tuple(map(_requires_grad, map(args.__getitem__, self._needs)))
        ctx.save_for_backward(*to_save)  # weights too, so that sharding and offloading see them
        ctx.set_materialize_grads(False)
        if self._differentiable and type(output) is tuple:
            ctx.mark_non_differentiable(*output[self._differentiable :])
        return output

    def _run_backward(self, ctx: Any, *grads: Tensor | None) -> _Optionals:
        if self.backward_op is not None and torch.is_grad_enabled():
            raise no_second_derivative(self._name)
        if is_in_functorch():
            return call_for_each_sample(self._name, self._run_backward, (ctx, *grads), {})
        grads = grads[: self._differentiable]
        for first in grads:
            if first is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if self.backward_op is not None and ctx.for_backward_op is not None:
            return None, *self.backward_op(first, self._backward_arguments(ctx, grads, saved), *ctx.for_backward_op)
        args, tensors = (ctx, grads, saved), grads + saved
        is_unwatched = ctx.is_taped and not (torch.is_grad_enabled() or count_dispatch_modes())
        if is_unwatched and PLAIN_TENSORS.issuperset(map(type, tensors)):  # so no gradient is None
            return run_taped(ctx.device_type, self._gradients, args, tensors, (ctx.inputs, ctx.template, ctx.needs))
        return without_autocast_on(ctx.device_type, self._gradients, args)

    def _backward_arguments(self, ctx: Any, grads: _Optionals, saved: _Optionals) -> tuple[Any, ...]:
        return (grads if self._differentiable else (grads,)) + unflatten(ctx.template, iter(saved)) + ctx.needs

    def _gradients(self, ctx: Any, grads: _Optionals, saved: _Optionals) -> _Optionals:
        found: list[Tensor | None] = [None]
        match(ctx.inputs, self._backward(*self._backward_arguments(ctx, grads, saved)), found, self._input_names)
        return tuple(found)

    def laid_out_gradients(self, grad: Tensor, args: tuple[Any, ...], inputs: str, layouts: Layouts) -> _Optionals:
        """Each gradient in the dtype and strides of its input, since the compiler was promised those."""
        found: list[Tensor | None] = []
        match(read(inputs), self._backward(*args), found, self._input_names)
        return tuple([layout and laid_out(each, layout, grad) for each, layout in zip(found, layouts, strict=True)])


def _requires_grad(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return value is not None and value.requires_grad
    tensors: list[Tensor] = []
    template = flatten(tuple, [value], tensors)
    return unflatten(template, iter([tensor.requires_grad for tensor in tensors]))[0]


def no_second_derivative(name: str) -> RuntimeError:
    return RuntimeError(
        f"trainboost's {name} has no second derivative. "
        "To use create_graph=True, turn off the plugin or the option that runs it."
    )
