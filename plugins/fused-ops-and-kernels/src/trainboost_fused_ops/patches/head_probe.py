"""Finds out what a model does around its head, by running its forward over a stub backbone and a tiny head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost_fused_ops.ops.head import Targets, score_rows
from trainboost_fused_ops.ops.scores import transform
from trainboost_fused_ops.ops.sweep import Head
from trainboost_kit.compat.transformers import LOSS_FUNCTION
from trainboost_kit.contracts import head as protocol
from trainboost_kit.models.structure import backbone_name
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.probing import close, probing, random_linear, random_tensor, stand_in

_BATCH, _TOKENS, _WIDTH = 2, 5, 8


@dataclass(frozen=True)
class HeadTraits:
    scale: float
    softcap: float | None
    uses_loss_function: bool
    """Whether `loss` is just what `loss_function` makes of the caller's labels."""
    has_router_logits: bool

    def head(self, module: nn.Linear, temperature: float) -> Head:
        return Head(module.weight, module.bias, self.scale, self.softcap).at(temperature)


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Stub(nn.Module):
    def __init__(self, answer: Any) -> None:
        super().__init__()
        self.answer, self.weight = answer, torch.empty(0)  # Mamba casts its states to the dtype of its head
        self.calls: list[list[Any]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append([*args, *kwargs.values()])
        return self.answer


def measure_head(model: PreTrainedModel) -> HeadTraits:
    """No config key is trusted: families name these constants differently, and some divide where others multiply."""
    with probing():
        inputs = {"input_ids": _tokens(model), "return_dict": True}
        logits = 20 * torch.randn(_BATCH, _TOKENS, _vocab(model), dtype=torch.float32).double()
        tiny, huge = 2.0**-30, 2.0**40
        logits[0, 0, :2] = torch.tensor([tiny, huge])
        found = _stubbed_model(model, _Stub(logits.clone()))(**inputs).logits
        scale, largest = found[0, 0, 0].item() / tiny, found[0, 0, 1].item()
        softcap = largest if largest < huge * scale / 2 else None
        if not scale > 0 or not torch.allclose(found.double(), transform(logits, scale, softcap), atol=1e-5):
            raise LeaveStock("the model does more to its logits than scale and soft-cap them")
        head = _Stub(logits[:, :0])
        output = _stubbed_model(model, head)(**inputs)
        if len(head.calls) != 1 or head.calls[0][0].shape != (_BATCH, _TOKENS, _WIDTH):
            raise LeaveStock("the model doesn't call its head once, on every position")
    return HeadTraits(scale, softcap, _uses_loss_function(model), hasattr(output, "router_logits"))


def trainer_problem(model: PreTrainedModel, traits: HeadTraits, forward: Callable[..., Any]) -> str | None:
    """Why our scores can't stand in for those of a trainer's `forward`, if they can't."""
    options = protocol.head_options(forward)
    try:
        with probing(), torch.no_grad():
            head, spy = random_linear(_WIDTH, _vocab(model)), _Stub(torch.empty(_BATCH, 0, _vocab(model)))
            twin, tokens = _stubbed_model(model, head), _tokens(model)
            labels = tokens.masked_fill(torch.eye(_BATCH, _TOKENS).roll(2, 1) > 0, protocol.IGNORE_INDEX)
            inputs = {"input_ids": tokens, "labels": labels, "fused_lm_head": True, "output_router_logits": False}
            support = torch.stack((_tokens(model), tokens, _tokens(model), torch.full_like(tokens, -1)), -1)
            calls = [inputs, {**inputs, "support_ids": support}]
            answers = [forward(twin, **call) for call in calls]
            with torch.autocast("cpu", dtype=torch.bfloat16):
                agrees = close(forward(twin, **inputs).log_probs, answers[0].log_probs) == options.in_float32
            setattr(twin, _head_name(model), spy)
            output = twin(**protocol.without_score_arguments(inputs))
            hidden, targets = spy.calls[0][0], protocol.next_token_targets(labels, None)
            ours = traits.head(head, options.temperature)
            for call, expected in zip(calls, answers, strict=True):
                scores = score_rows(
                    hidden, ours, Targets(targets, protocol.IGNORE_INDEX, None, protocol.support_of_targets(call))
                )
                actual = protocol.token_scores(twin, call, output, *scores)
                if missing := [name for name in expected if name not in actual]:
                    return f"the trainer asks for {missing[0]} too"
                agrees &= all(_agrees(actual[name], expected[name]) for name in expected)
            if agrees:
                return None
    except LeaveStock:
        pass
    return "the trainer's own head gives other scores than ours"


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    """With an absolute margin too: a score may lie near zero, as the difference of far larger numbers."""
    return actual.shape == expected.shape and torch.allclose(actual.double(), expected.double(), 1e-5, 1e-4)


def _uses_loss_function(model: PreTrainedModel) -> bool:
    try:
        with probing():
            twin, tokens = _stubbed_model(model, _Stub(torch.empty(_BATCH, 0, _vocab(model)))), _tokens(model)
            loss_function = _Stub(torch.tensor(0.375))
            vars(twin)[LOSS_FUNCTION] = loss_function
            # The stub has no router logits to take a balancing loss of.
            options = {"output_router_logits": False} if protocol.wants_router_logits(model, {}) else {}
            loss = twin(input_ids=tokens, labels=tokens, return_dict=True, **options).loss
            return loss.item() == 0.375 and any(argument is tokens for argument in loss_function.calls[0])
    except LeaveStock:
        return False


def backbone_numbers(model: PreTrainedModel) -> dict[str, float]:
    """The backbone's numeric attributes. Falcon-H1 keeps the scale of its logits among them."""
    members = vars(model._modules[name]) if (name := backbone_name(model)) else {}
    return {name: value for name, value in members.items() if type(value) in (int, float)}


def _stubbed_model(model: PreTrainedModel, head: nn.Module) -> PreTrainedModel:
    backbone = _Stub(_BackboneOutput(random_tensor(_BATCH, _TOKENS, _WIDTH)))
    vars(backbone).update(backbone_numbers(model))
    twin = stand_in(model, **{_head_name(model): head, str(backbone_name(model)): backbone})
    twin.get_output_embeddings = lambda: head  # the stock method wants to see input embeddings too
    return twin


def _head_name(model: PreTrainedModel) -> str:
    head = model.get_output_embeddings()
    for name, child in model.named_children():
        if child is head and backbone_name(model):
            return name
    raise LeaveStock("the model is not a backbone and a head")


def _vocab(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def _tokens(model: PreTrainedModel) -> Tensor:
    return torch.randint(_vocab(model), (_BATCH, _TOKENS))
