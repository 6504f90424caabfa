"""Cuts a model into pipeline stages. Every stage still runs the model's own forward, and skips the others' layers.

So masks, positions and unpadding come out the same on all of them, and only hidden states need to travel.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost_distributed.patches.calls import intercept
from trainboost_distributed.ranks import Groups, own_share
from trainboost_distributed.shard_specs import ShardSpecs

STAGE_IO = "trainboost_stage_io"
"""The keyword argument under which a `StageIO` reaches the layers."""


@dataclass
class StageIO:
    received: Tensor | None
    """The previous stage's hidden states: a row for each token, then padding."""
    sent: Tensor | None = None
    tokens: int = -1


class StageDone(Exception):
    """Leaves the model's forward before the head, on all stages but the last."""


def pipeline_modules(model: PreTrainedModel, stages: int) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """What comes before the layers, the layers, and what follows them, from the model's own `pp_plan`."""
    backbone, plan = model.base_model, list(model.base_model.pp_plan or ())
    children = {name: backbone._modules.get(name) for name in plan}
    lists = [name for name in plan if isinstance(children[name], nn.ModuleList)]
    planned = [*filter(None, children.values()), model.get_output_embeddings()]
    if len(lists) != 1 or {*map(id, nn.ModuleList(planned).parameters())} != {*map(id, model.parameters())}:
        raise UnsupportedModelError(
            f"'pipeline_parallel' can't split {type(model).__name__}: transformers has no plan that makes it one "
            "sequence of layers. Use 'fsdp'."
        )
    layers, place = list(children[lists[0]]), plan.index(lists[0])
    if len(layers) < stages:
        raise UnsupportedModelError(f"'pipeline_parallel' can't share {len(layers)} layers among {stages} stages.")
    before, after = ([*filter(None, map(children.get, names))] for names in (plan[:place], plan[place + 1 :]))
    return before, layers, after


def keep_own_stage(model: PreTrainedModel, specs: ShardSpecs, groups: Groups) -> list[nn.Module]:
    """Returns this stage's layers. Other stages' modules stay, emptied, so that the model keeps its stock names."""
    stage, stages = groups.pipeline.rank(), groups.pipeline.size()
    before, layers, after = pipeline_modules(model, stages)
    span, head = own_share(len(layers), groups.pipeline), model.get_output_embeddings()
    own = layers[span.start : span.stop]
    is_first, is_last = stage == 0, stage == stages - 1
    held = set(specs.within(*own, *before * is_first, *(*after, head) * is_last))
    tied = set(specs.within(*before)) & set(specs.within(*after, head))
    for spec in specs:
        if spec not in held:
            spec.compute_box = None
        elif spec in tied:
            spec.reductions.append((groups.pipeline_ends, 1))
    for module in (*before, *layers, *after):
        if module not in (*own, *before * is_first, *after * is_last):
            intercept(module, _skip)
    if not is_first:
        embeddings = model.get_input_embeddings()
        intercept(embeddings, partial(_placeholder, embeddings.weight.shape[1], model.dtype))
        intercept(layers[span.start - 1], _receive)
    if not is_last:
        intercept(layers[span.stop], _send)
        model.base_model.register_forward_hook(_stop, with_kwargs=True)
    return own


def _placeholder(width: int, dtype: torch.dtype, call: Any, tokens: Tensor) -> Tensor:
    """Stands in for the embeddings on later stages. It differs by token, for other plugins' first-use checks."""
    return torch.sin(tokens[..., None] * torch.arange(1.0, width + 1, device=tokens.device)).to(dtype)


def _skip(call: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden


def _receive(call: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (stage_io := kwargs.get(STAGE_IO)) is None:
        return hidden
    stage_io.tokens = hidden.shape[:-1].numel()
    return stage_io.received[: stage_io.tokens].view(hidden.shape).to(hidden.dtype)


def _send(call: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (stage_io := kwargs.get(STAGE_IO)) is not None:
        stage_io.sent = hidden.flatten(0, -2)
        stage_io.tokens = len(stage_io.sent)
    return hidden


def _stop(backbone: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if STAGE_IO in kwargs:
        raise StageDone
