"""One definition of an op gives both its eager autograd node and its compiled form.

    @Op
    def _scale(x: Tensor, factor: float) -> Tensor:
        return KERNEL(x, factor)

    @_scale.register_fake
    def _(x: Tensor) -> Tensor:
        return x.new_empty(x.shape)

    @_scale.register_backward
    def _(grad: Tensor, factor: float) -> Gradients:
        return {"x": KERNEL(grad, factor)}

An eager call runs these functions directly, since the dispatcher takes more host time than a kernel launch.
Tracers, dispatch modes and tensor subclasses see the library ops `trainboost::scale` and `trainboost::scale_backward`.
"""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from trainboost_kit.compat.torch import is_in_forward_mode
from trainboost_kit.kernels.ops import IMPLEMENTATIONS, device_type, is_traced, without_autocast_on
from trainboost_kit.kernels.structures import Template, decode, encode, flatten, match, read, unflatten

Gradients = dict[str, Any]
"""By argument name. A structure's gradient is a sequence of its parts' gradients, or a dictionary by field name."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


_Layouts = list[_Layout | None]
_Optionals = tuple[Tensor | None, ...]

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_ARGUMENTS = "(Tensor[] tensors, SymInt[] ints, float[] floats, str template)"
_LIBRARY = torch.library.Library("trainboost", "FRAGMENT")


class Op:
    """Wraps a forward function. It runs without autocast, changes no argument, and returns a tensor or a tuple of them.

    The first argument is a tensor. The others may also be constants or structures (see structures.py), and have no
    defaults. Classes and functions among them must be importable. A call with any other object always runs directly.
    """

    def __init__(self, forward: Callable[..., Any], name: str = "", tags: Sequence[torch.Tag] = ()) -> None:
        self.name = name or forward.__name__.strip("_")
        self._forward, self._parameters, self._tags = forward, _parameters(forward), tags
        self._library_op: Any = None
        self._apply: Any = None
        self._has_saved = False
        self._revision = ""

    def register_fake(self, fake: Callable[..., Any]) -> None:
        """`fake` names the arguments that it needs, and returns what forward does, but uninitialised.

        Without it, the op is a graph break.
        """
        picks = [self._parameters.index(name) for name in _parameters(fake)]
        self._result_templates: dict[str, Template] = {}

        def flat(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
            def call(tensors: list[Tensor], ints: list[int], floats: list[float], template: str) -> list[Tensor]:
                args, results = decode(tensors, ints, floats, template), list[Tensor]()
                result = without_autocast_on(device_type(args[0]), function, args)
                self._result_templates[template] = flatten(tuple, [result], results)  # a library op can't return it
                return _without_aliases(results, tensors)

            return call

        name = f"trainboost::{self.name}"
        IMPLEMENTATIONS[name] = body = flat(self._forward)
        schema = f"{_ARGUMENTS} -> Tensor[]"
        self._library_op = torch.library.custom_op(name, body, mutates_args=(), schema=schema, tags=self._tags)
        self._library_op.register_fake(flat(lambda *args: fake(*[args[index] for index in picks])))

        # torch.compile records this op, and autograd then traces through it to the node and the library ops.
        _LIBRARY.define(f"{self.name}_call{_ARGUMENTS} -> (Tensor[], Tensor[])", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(f"{self.name}_call", self._call_encoded, "CompositeImplicitAutograd")
        self._composite_op = getattr(torch.ops.trainboost, f"{self.name}_call").default

    def register_backward(self, backward: Callable[..., Gradients]) -> None:
        """`backward` gives the gradients. Under torch.compile it is one opaque op. Its parameters are, by name:

        - first `grad` or `grad_*` for each leading output that has a gradient, or `grads` for all of them. That of an
          unused output is None, and backward is skipped if all are;
        - any of forward's arguments, and `output`. Only what it names is saved;
        - `needs_NAME`: the argument NAME, with `requires_grad` in place of each tensor, or False if it is None;
        - `saved`: forward then returns `(output, saved)`, where `saved` is anything that an argument may be;
        - any other name, which the op's caller passes by keyword, for backward alone.
        """
        self._register_node(backward, is_composite=False)
        self._backward_op = Op(self._laid_out_gradients, f"{self.name}_backward", self._tags)
        self._backward_op.register_fake(_fake_gradients)

    def register_composite_backward(self, backward: Callable[..., Gradients]) -> None:
        """For a backward that is made of ops and PyTorch's functions, so that it can be traced and differentiated."""
        self._register_node(backward, is_composite=True)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if len(args) < len(self._parameters):
            args = (*args, *[named.pop(name) for name in self._parameters[len(args) :]])
        if not torch.compiler.is_dynamo_compiling():
            return self._call(args, named)
        *encoded, template = encode((args, tuple(named), tuple(named.values()), self._revision))
        if template is None or self._library_op is None:
            return torch.compiler.disable(self._call)(args, named)
        single, several = self._composite_op(*encoded, template)
        return single[0] if single else tuple(several)

    def _call_encoded(self, *encoded: Any) -> tuple[list[Tensor], list[Tensor]]:
        args, names, values, _ = decode(*encoded)
        output = self._call(args, dict(zip(names, values, strict=True)))
        return ([output], []) if isinstance(output, Tensor) else ([], list(output))

    def _call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if is_in_forward_mode():  # torch would take the tangent for zero
            raise NotImplementedError(f"{self.name} has no forward-mode derivative. Use reverse mode or stock PyTorch.")
        dispatches = is_traced() or type(args[0]) not in _PLAIN or args[0].is_meta
        if torch.is_grad_enabled():
            tensors: list[Tensor] = []
            inputs = flatten(tuple, args, tensors)
            dispatches = dispatches or not _PLAIN.issuperset(map(type, tensors))
            if self._apply is not None:
                return (self._node.apply if dispatches else self._apply)((args, named, inputs, dispatches), *tensors)
            if any(tensor.requires_grad for tensor in tensors):
                raise _no_derivative(self.name)
        result = self._run(args, dispatches)
        return result[0] if self._has_saved else result

    def _run(self, args: tuple[Any, ...], dispatches: bool) -> Any:
        if dispatches and self._library_op is not None:
            *encoded, template = encode(args)
            if template is not None:
                results = self._library_op(*encoded, template)
                return unflatten(self._result_templates[template], iter(results))[0]
        return without_autocast_on(device_type(args[0]), self._forward, args)

    def _register_node(self, backward: Callable[..., Gradients], is_composite: bool) -> None:
        names = _parameters(backward)
        grad_names = [name for name in names if name.partition("_")[0] in ("grad", "grads")]
        self._backward, self._is_composite, self._has_saved = backward, is_composite, "saved" in names
        # Compiled graphs are cached on disk by their calls, so a changed backward must change the call.
        self._revision = f"{crc32(repr((names, backward.__code__.co_code)).encode()):x}"
        self._differentiable = None if grad_names == ["grads"] else len(grad_names)
        # Backward's other arguments are picked by position, from the list that `_node_forward` builds.
        needs = [name for name in names if name.startswith("needs_")]
        known = [*self._parameters, "output", "saved", *needs]
        self._needs = [self._parameters.index(name.removeprefix("needs_")) for name in needs]
        self._keywords = [name for name in names[len(grad_names) :] if name not in known]
        self._picks = [(known + self._keywords).index(name) for name in names[len(grad_names) :]]
        methods = {"forward": staticmethod(self._node_forward), "backward": staticmethod(self._node_backward)}
        self._node: Any = type(f"trainboost_{self.name}_", (torch.autograd.Function,), methods)
        # This skips the slow checks that `Function.apply` makes for torch.func.
        self._apply = super(torch.autograd.Function, self._node).apply  # type: ignore[misc]

    def _node_forward(self, ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        args, named, ctx.inputs, dispatches = call
        result = self._run(args, dispatches)
        output, saved = result if self._has_saved else (result, None)
        values = [*args, output, saved]
        for index in self._needs:
            values.append(_requires_grad(args[index]))
        values += map(named.__getitem__, self._keywords)
        to_save: list[Tensor] = []
        ctx.template = flatten(tuple, map(values.__getitem__, self._picks), to_save)
        ctx.save_for_backward(*to_save)  # weights too, so that sharding and offloading see them
        ctx.set_materialize_grads(False)
        if self._differentiable and type(output) is tuple:
            ctx.mark_non_differentiable(*output[self._differentiable :])
        ctx.device_type, ctx.for_backward_op = device_type(args[0]), None
        if dispatches and self._library_op and not self._is_composite and (template := encode(args)[-1]):
            ctx.for_backward_op = template, [_layout(tensor) if tensor.requires_grad else None for tensor in tensors]
        return output

    def _node_backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not self._is_composite:
            raise _no_derivative(f"{self.name}_backward")
        grads = grads[: self._differentiable]
        for first in grads:
            if first is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        args = (grads if self._differentiable else (grads,)) + unflatten(ctx.template, iter(ctx.saved_tensors))
        if ctx.for_backward_op is not None:
            return None, *self._backward_op(first, args, *ctx.for_backward_op)
        found: list[Tensor | None] = [None]
        match(ctx.inputs, without_autocast_on(ctx.device_type, self._backward, args), found, self._parameters)
        return tuple(found)

    def _laid_out_gradients(self, grad: Tensor, args: tuple[Any, ...], inputs: str, layouts: _Layouts) -> _Optionals:
        """Each gradient in the dtype and strides of its input, since the compiler was promised those."""
        found: list[Tensor | None] = []
        match(read(inputs), self._backward(*args), found, self._parameters)
        return tuple([layout and _laid_out(each, layout, grad) for each, layout in zip(found, layouts, strict=True)])


def _fake_gradients(grad: Tensor, layouts: _Layouts) -> _Optionals:
    return tuple([layout and _new(layout, grad) for layout in layouts])


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride(), tensor.dtype)


def _new(layout: _Layout, like: Tensor) -> Tensor:
    return like.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)


def _laid_out(gradient: Tensor | None, layout: _Layout, like: Tensor) -> Tensor:
    if gradient is None:
        return _new(layout, like).zero_()
    if (gradient.shape, gradient.stride(), gradient.dtype) == layout and not gradient.storage_offset():
        return gradient
    return _new(layout, like).copy_(gradient)


def _without_aliases(results: list[Tensor], arguments: list[Tensor]) -> list[Tensor]:
    """A library op may return no memory that an argument or another result has."""
    taken = {tensor.untyped_storage() for tensor in arguments}
    for index, result in enumerate(results):
        if result.untyped_storage() in taken:
            results[index] = result.clone()
        taken.add(result.untyped_storage())
    return results


def _requires_grad(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return value is not None and value.requires_grad
    tensors: list[Tensor] = []
    return unflatten(flatten(tuple, [value], tensors), (tensor.requires_grad for tensor in tensors))[0]


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(signature(function).parameters)


def _no_derivative(name: str) -> RuntimeError:
    if not name.endswith("_backward"):
        return RuntimeError(f"The op {name} has no derivative. Detach its arguments.")
    return RuntimeError(
        f"trainboost's {name.removesuffix('_backward')} has no second derivative. "
        "To use create_graph=True, turn off the plugin or the option that runs it."
    )
