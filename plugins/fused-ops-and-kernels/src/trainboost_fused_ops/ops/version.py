"""A tensor's version counter, which rises with each change in place, as a number that torch.compile can compare."""

import torch
from torch import Tensor

from trainboost_kit.compat.torch import version_of
from trainboost_kit.kernels.op import Op


def version(x: Tensor) -> int:
    """Dynamo makes the counter a symbol with no value, but knows shapes. The compiler then drops the unused op."""
    return _as_shape(x.detach()).shape[0] if torch.compiler.is_dynamo_compiling() else _read(x)


def _read(x: Tensor) -> int:
    return 0 if x.is_inference() else version_of(x)


def _version_as_shape(x: Tensor) -> Tensor:
    return x.new_empty(_read(x), 0)


_as_shape = Op(_version_as_shape)
_as_shape.register_fake(_version_as_shape)
