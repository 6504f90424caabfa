"""The trainer's head protocol: what trainers ask of a causal LM's head, and the answer that they expect.

Plain `Trainer` passes `labels` and reads `loss`. TRL's trainers replace the model's forward, pass
`fused_lm_head=True`, and read scores for each token.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from trainboost_kit.compat import trl_methods

if TYPE_CHECKING:
    from peft import PeftModel

Model: TypeAlias = "PreTrainedModel | PeftModel"

IGNORE_INDEX = -100

_FUSED_HEAD = "_trainboost_head"
_SCORE_ARGUMENTS = {"fused_lm_head", "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef"}
_SCORE_ARGUMENTS |= {"support_ids"}


@dataclass
class TokenScores(ModelOutput):
    """The answer to `fused_lm_head=True`. Each per-token field is zero where there is no label."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    is_top1: Tensor | None = None
    label_mask: Tensor | None = None
    aux_loss: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


class HeadOptions(NamedTuple):
    """What a TRL trainer has set for all the calls of its head."""

    temperature: float = 1.0
    in_float32: bool = False


class FusedHead(Protocol):
    """A plugin's head that scores the labels a chunk at a time, and makes no full logits."""

    @property
    def is_scoring(self) -> bool:
        """Whether it serves the model's call that is under way. It must know by the time the backbone starts."""

    def can_score(self, model: PreTrainedModel) -> bool:
        """Whether the model's own loss is the mean of its scores, so that any caller may pass `fused_lm_head=True`."""


def set_fused_head(model: nn.Module, head: FusedHead) -> None:
    vars(model)[_FUSED_HEAD] = head


def fused_head(model: nn.Module) -> FusedHead | None:
    return vars(model).get(_FUSED_HEAD)


def causal_lm(model: Model) -> PreTrainedModel:
    """The transformers model inside PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def next_token_targets(labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """For each position, the token that it must predict."""
    if shift_labels is not None:
        return shift_labels
    assert labels is not None
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def mean_loss(total: Tensor, counted: Tensor | int, num_items_in_batch: Tensor | float | None) -> Tensor:
    """A summed loss over the labels of the whole accumulated batch. With no label at all, zero.

    `counted` is this microbatch's number of labels, or a mask of them.
    """
    count = num_items_in_batch
    if count is None:
        count = counted.sum() if isinstance(counted, Tensor) else counted
    if not isinstance(count, Tensor):  # making a tensor of it would wait for the device
        return total / (count if count > 0 else 1)
    count = count.to(total.device)
    return total / torch.where(count > 0, count, 1)


def trainer_forward(model: PreTrainedModel) -> Callable[..., Any] | None:
    """The unbound forward that a TRL trainer has given this model, without accelerate's autocast around it."""
    forward = getattr(model.forward, "__func__", model.forward)
    while forward is not None and "fused_lm_head" not in _keywords(forward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def head_options(forward: Callable[..., Any]) -> HeadOptions:
    """The options that can be read from a `trainer_forward`. Compare results with it before relying on them."""
    found = trl_methods.head_options(forward)
    return HeadOptions(float(found.get("temperature", 1.0)), bool(found.get("cast_lm_head_to_fp32")))


def support_of_targets(kwargs: Mapping[str, Any]) -> Tensor | None:
    """For each position, the tokens among which its `next_token_targets` was sampled, if the call gives them."""
    support = kwargs.get("support_ids")
    return support if support is None or kwargs.get("shift_labels") is not None else support.roll(-1, 1)


def unknown_score_arguments(forward: Callable[..., Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Arguments of this call that change what the trainer's head computes, in ways that `TokenScores` doesn't cover."""
    return [name for name in _keywords(forward) if name not in _SCORE_ARGUMENTS and kwargs.get(name) is not None]


def without_score_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The call's arguments, changed so that the trainer's forward passes them on to the model's own."""
    kept = {name: value for name, value in kwargs.items() if name not in _SCORE_ARGUMENTS}
    return {**kept, "use_cache": False, "return_dict": True}


def wants_router_logits(model: PreTrainedModel, kwargs: Mapping[str, Any]) -> bool:
    default = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(kwargs.get("output_router_logits", default))


def token_scores(
    model: PreTrainedModel,
    kwargs: Mapping[str, Any],
    output: Any,
    log_probs: Tensor,
    entropy: Tensor,
    is_top1: Tensor,
    *moments: Tensor,
) -> TokenScores:
    """Answer a call with `kwargs`, given the model's `output` and the scores of its `next_token_targets`.

    `moments` are `mean_logits` and `log_sum_sq_probs`, from a head that has them.
    """
    targets, scores = kwargs.get("shift_labels"), [log_probs, entropy, is_top1, *moments]
    if targets is None:
        targets, scores = kwargs["labels"][:, 1:], [each[:, :-1] for each in scores]
    # Not views: FSDP hooks each output that has a gradient, and a change in place would take the hook off a view.
    scores[:2] = scores[0].clone(), scores[1].clone()
    # A model may be split over several devices, and the trainer expects the answer where its batch is.
    log_probs, entropy, is_top1, *rest = (each.to(targets.device) for each in scores)
    mask = targets != IGNORE_INDEX
    loss = mean_loss(-log_probs.sum(), mask, kwargs.get("num_items_in_batch"))
    aux_loss = None
    if wants_router_logits(model, kwargs):
        config = model.config.get_text_config()
        aux_loss = _balancing_loss(config, output.router_logits, kwargs.get("attention_mask"), loss).to(loss.device)
        weight = kwargs.get("router_aux_loss_coef")
        loss = loss + (getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight) * aux_loss
    return TokenScores(loss, log_probs, entropy, is_top1, mask, aux_loss, *rest)


def _balancing_loss(
    config: PreTrainedConfig, router_logits: Any, attention_mask: Tensor | None, like: Tensor
) -> Tensor:
    # TRL gives every family Mixtral's formula.
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not router_logits:
        return like.new_zeros(())
    experts = router_logits[0].shape[-1]
    return load_balancing_loss_func(router_logits, experts, config.num_experts_per_tok, attention_mask)


def _keywords(function: Any) -> list[str]:
    # From the code, because `functools.wraps` makes `inspect.signature` describe the model's own forward.
    code = getattr(function, "__code__", None)
    return inspect.getargs(code).args[code.co_argcount :] if code else []
