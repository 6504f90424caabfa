"""A tensor's version, which changes with each write in place, in a form that torch.compile can compare."""

import torch
from torch import Tensor

from trainboost_kit.compat.side_effects import current_compile_id
from trainboost_kit.compat.torch import version_of
from trainboost_kit.kernels.op import Op


def version(x: Tensor) -> object:
    if not torch.compiler.is_dynamo_compiling():
        return _read(x)
    # Dynamo can't branch on the counter, but can on a shape. Each graph counts from zero, and drops the unused op.
    return current_compile_id(), _as_shape(x.detach()).shape[0]


def _read(x: Tensor) -> int:
    return 0 if x.is_inference() else version_of(x)


def _version_as_shape(x: Tensor) -> Tensor:
    return x.new_empty(_read(x), 0)


_as_shape = Op(_version_as_shape)
_as_shape.register_fake(_version_as_shape)
