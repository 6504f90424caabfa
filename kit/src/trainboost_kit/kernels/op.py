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
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.compat.torch import count_dispatch_modes, is_in_forward_mode, is_in_functorch
from trainboost_kit.kernels.library_op import LibraryOp, fake_gradients
from trainboost_kit.kernels.node import Node, no_second_derivative
from trainboost_kit.kernels.structures import call_for_each_sample, flatten
from trainboost_kit.kernels.tape import run_taped
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, device_type, without_autocast_on

Gradients = dict[str, Any]
"""By argument name. A structure's gradient is a sequence of its parts' gradients, or a dictionary by field name."""


class Op:
    """Wraps a forward function. It runs without autocast, changes no argument, and returns a tensor or a tuple of them.

    The first argument is a tensor. The others may also be constants or structures (see structures.py), and have no
    defaults. Classes and functions among them must be importable. A call with any other object always runs directly.
    """

    is_static = False

    def __init__(self, forward: Callable[..., Any], name: str = "", tags: Sequence[torch.Tag] = ()) -> None:
        self.name = name or forward.__name__.strip("_")
        self._forward, self._parameters, self._tags = forward, tuple(signature(forward).parameters), tags
        self._library_op: LibraryOp | None = None
        self._node: Node | None = None

    def register_fake(self, fake: Callable[..., Any]) -> None:
        """`fake` names the arguments that it needs, and returns what forward does, but uninitialised.

        Without it, the op is a graph break.
        """
        picks = [self._parameters.index(name) for name in signature(fake).parameters]
        self._library_op = LibraryOp(
            self.name, self._forward, lambda *args: fake(*[args[index] for index in picks]), self, self._tags
        )

    def register_backward(self, backward: Callable[..., Gradients]) -> None:
        """`backward` gives the gradients. Under torch.compile it is one opaque op. Its parameters, in order:

        - `grad` or `grad_*` for each leading output that has a gradient, or `grads` for all of them. That of an
          unused output is None, and backward is skipped if all are;
        - any of forward's arguments. Only what it names is saved;
        - `output`; `saved`, for which forward returns `(output, saved)`, with anything that an argument may be; and any
          other name, which the op's caller passes by keyword, for backward alone;
        - `needs_NAME`: the argument NAME, with `requires_grad` in place of each tensor, or False if it is None.
        """
        node = self._node = Node(self.name, self._forward, backward, self.is_static)
        node.backward_op = backward_op = Op(node.laid_out_gradients, f"{self.name}_backward", self._tags)
        backward_op.register_fake(fake_gradients)

    def register_composite_backward(self, backward: Callable[..., Gradients]) -> None:
        """For a backward that is made of ops and PyTorch's functions, so that it can be traced and differentiated."""
        self._node = Node(self.name, self._forward, backward, self.is_static)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if len(args) < len(self._parameters):
            args = (*args, *[named.pop(name) for name in self._parameters[len(args) :]])
        if torch.compiler.is_dynamo_compiling():
            output = self._library_op and self._library_op.record_call(args, named)
            return torch.compiler.disable(self.__call__)(*args, **named) if output is None else output
        if is_in_forward_mode():  # torch would take the tangent for zero
            raise NotImplementedError(f"{self.name} has no forward-mode derivative. Use reverse mode or stock PyTorch.")
        # A trace would lack the kernel, and return uninitialised memory.
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise NotImplementedError(f"torch.jit.trace can't record {self.name}. Trace a stock model.")
        if is_in_functorch():
            return call_for_each_sample(self.name, self, args, named)

        node, first = self._node, args[0]
        is_watched = count_dispatch_modes() > 0 or type(first) not in PLAIN_TENSORS or first.is_meta
        if torch.is_grad_enabled():
            if node is not None:
                return node(args, named, self._library_op, is_watched)
            tensors: list[Tensor] = []
            flatten(tuple, args, tensors)
            if any(tensor.requires_grad for tensor in tensors):
                raise _no_derivative(self.name)
        result = self._run(args, is_watched)
        return result[0] if node is not None and node.has_saved else result

    def _run(self, args: tuple[Any, ...], is_watched: bool) -> Any:
        if is_watched and self._library_op is not None:
            return self._library_op(args)
        if self.is_static and not is_watched:
            tensors: list[Tensor] = []
            template = flatten(tuple, args, tensors)
            if PLAIN_TENSORS.issuperset(map(type, tensors)):
                return run_taped(device_type(args[0]), self._forward, args, tensors, (self._parameters, template))
        return without_autocast_on(device_type(args[0]), self._forward, args)


class StaticOp(Op):
    """An op whose work, in both directions, depends only on its constants and on its tensors' layouts.

    Its Python runs only for the first two calls of each kind. Later ones replay a tape (tape.py), which holds only
    what went through torch's functions or a `Kernel`. Its tensors lie on one device, and its constants are compared
    by `==`, so 1, 1.0 and True must mean the same.
    """

    is_static = True


def _no_derivative(name: str) -> RuntimeError:
    if name.endswith("_backward"):
        return no_second_derivative(name.removesuffix("_backward"))
    return RuntimeError(f"The op {name} has no derivative. Detach its arguments.")
