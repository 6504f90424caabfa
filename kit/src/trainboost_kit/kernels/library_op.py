"""An `Op` as `torch.library` ops, which take flat lists of tensors and numbers, and promise their results' layouts."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from trainboost_kit.compat.torch import without_dispatch_modes
from trainboost_kit.kernels.structures import decode, encode, flatten, unflatten
from trainboost_kit.kernels.tensors import IMPLEMENTATIONS, device_type, without_autocast_on

Function = Callable[..., Any]

_ARGUMENTS = "(Tensor[] tensors, SymInt[] ints, float[] floats, str template)"
_LIBRARY = torch.library.Library("trainboost", "FRAGMENT")
_LAST_RESULT = threading.local()
"""A library op returns only its result's tensors, and leaves the `template` here."""


class LibraryOp:
    """`trainboost::NAME` runs `forward`, and has no gradient. `trainboost::NAME_call` runs `call`, which adds that.

    torch.compile records the second, and then traces through it to the first and to the backward.
    """

    def __init__(self, name: str, forward: Function, fake: Function, call: Function, tags: Sequence[torch.Tag]) -> None:
        self._forward, self._fake, self._call = forward, fake, call
        # Compiled graphs are cached on disk by their calls, so changed code must change the calls.
        self._revision = _checksum(Path(forward.__code__.co_filename).parent) + _checksum(Path(__file__).parent)

        IMPLEMENTATIONS[f"trainboost::{name}"] = body = _flat(forward)
        schema = f"{_ARGUMENTS} -> Tensor[]"
        self._op = torch.library.custom_op(f"trainboost::{name}", body, mutates_args=(), schema=schema, tags=tags)
        self._op.register_fake(_flat(fake))

        _LIBRARY.define(f"{name}_call{_ARGUMENTS} -> (Tensor[], Tensor[])", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(f"{name}_call", self._run_call, "CompositeImplicitAutograd")
        self._call_op = getattr(torch.ops.trainboost, f"{name}_call").default

    def __call__(self, args: tuple[Any, ...]) -> Any:
        """`forward(*args)`, through the dispatcher if the arguments can be encoded."""
        *encoded, template = encode((args, self._revision))
        if template is None:
            return without_autocast_on(device_type(args[0]), self._forward, args)
        _LAST_RESULT.template = None
        results = self._op(*encoded, template)
        if _LAST_RESULT.template is None:  # a mode answered from its cache, as selective checkpointing does
            with without_dispatch_modes():
                _LAST_RESULT.template = flatten(tuple, [self._fake(*args)], [])
        return unflatten(_LAST_RESULT.template, iter(results))[0]

    def record_call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """For torch.compile: the output of `call`, or None if the arguments can't be encoded."""
        *encoded, template = encode((args, tuple(named), tuple(named.values()), self._revision))
        if template is None:
            return None
        single, several = self._call_op(*encoded, template)
        return single[0] if single else tuple(several)

    def _run_call(self, *encoded: Any) -> tuple[list[Tensor], list[Tensor]]:
        args, names, values, _ = decode(*encoded)
        output = self._call(*args, **dict(zip(names, values, strict=True)))
        return ([output], []) if isinstance(output, Tensor) else ([], list(output))


def _flat(function: Function) -> Callable[..., list[Tensor]]:
    def call(tensors: list[Tensor], ints: list[int], floats: list[float], template: str) -> list[Tensor]:
        (args, _), results = decode(tensors, ints, floats, template), list[Tensor]()
        result = without_autocast_on(device_type(args[0]), function, args)
        _LAST_RESULT.template = flatten(tuple, [result], results)
        return _without_aliases(results, tensors)

    return call


def _without_aliases(results: list[Tensor], arguments: list[Tensor]) -> list[Tensor]:
    """A library op may return no memory that an argument or another result has."""
    taken = {tensor.untyped_storage() for tensor in arguments}
    for index, result in enumerate(results):
        if result.untyped_storage() in taken:
            results[index] = result.clone()
        taken.add(result.untyped_storage())
    return results


@cache
def _checksum(folder: Path) -> str:
    return f"{crc32(b''.join(path.read_bytes() for path in sorted(folder.glob('*.py')))):08x}"


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def new(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


Layouts = list[Layout | None]
"""For each of an op's input tensors, the layout of its gradient, if it needs one."""


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride(), tensor.dtype)


def fake_gradients(grad: Tensor, layouts: Layouts) -> tuple[Tensor | None, ...]:
    return tuple([layout and layout.new(grad) for layout in layouts])


def laid_out(gradient: Tensor | None, layout: Layout, like: Tensor) -> Tensor:
    if gradient is None:
        return layout.new(like).zero_()
    if (gradient.shape, gradient.stride(), gradient.dtype) == layout and not gradient.storage_offset():
        return gradient
    return layout.new(like).copy_(gradient)
