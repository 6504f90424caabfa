"""Makes TRL's head skip the padding in the backbone's output, on a CPU too.

On a GPU it scores only labelled tokens. Elsewhere it scores every position, to keep its shapes fixed for devices that
compile them. A CPU compiles nothing, and there the padding would cost the head more than the layers had saved.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch

from trainboost_kit.compat.rebinding import rebind_outermost
from trainboost_kit.compat.trl import HEAD_SWITCH
from trainboost_kit.contracts.head import Model, causal_lm, trainer_forward


def score_only_labels(model: Model) -> None:
    """Make TRL's head skip unlabelled tokens in this model. Does nothing unless it has a TRL trainer's forward."""
    model = causal_lm(model)
    forward: Any = trainer_forward(model)
    is_unwrapped = isinstance(model.forward, MethodType) and model.forward.__func__ is forward
    if is_unwrapped and HEAD_SWITCH in forward.__code__.co_names:
        switch = partial(_selects_labels, forward.__globals__[HEAD_SWITCH])
        model.forward = MethodType(rebind_outermost(forward, HEAD_SWITCH, switch), model)


def _selects_labels(stock: Any, device: torch.device) -> bool:
    return (device.type == "cpu" and not torch.compiler.is_compiling()) or stock(device)
