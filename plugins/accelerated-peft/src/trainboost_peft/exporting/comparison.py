"""How far a file's next-token distributions are from the trained model's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_peft.quantizing.float32 import in_float32

TOP_K = 40


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]


class TopK(NamedTuple):
    """A row for each token of the samples' answers, with the likeliest token first."""

    tokens: Tensor
    log_probs: Tensor


class Comparison(NamedTuple):
    divergence: float
    """KL, in nats for each token. The tokens outside the top k count as one."""
    error: float
    """In the logits, as a share of their spread. Unlike KL, it shows a fault where the distribution is nearly flat."""
    top1_matches: int
    positions: int
    base_divergence: float | None
    """The same divergence for the model with its adapter off."""
    effect_error: float | None
    """How far the adapter's change to the log-probabilities is weaker or stronger in the file, as a share of it."""

    def __str__(self) -> str:
        text = f"KL divergence from the trained model: {self.divergence:.1e} nats a token"
        text += "" if self.base_divergence is None else f" (the base model's is {self.base_divergence:.1e})"
        text += f". The likeliest token is the same at {self.top1_matches} of {self.positions} positions."
        if self.effect_error is not None:
            text += f"\nThe adapter's effect is off by {self.effect_error:.0%}. Over 20%, give --quant more bits."
        return text


def log_probs(model: Model, samples: Sequence[Sample]) -> Tensor:
    """The distribution before each token of the answers, in float32."""
    found = []
    with in_float32(causal_lm(model), torch.device("cpu")):
        for prompt, answer in samples:
            tokens = torch.tensor([prompt + answer[:-1]])
            found.append(model(input_ids=tokens, use_cache=False, logits_to_keep=len(answer)).logits[0])
    return torch.cat(found).float().log_softmax(-1)


def compare(file: TopK, trained: Tensor, untrained: Tensor | None) -> Comparison:
    wanted, found = trained.gather(1, file.tokens).double(), file.log_probs.double()
    weights = wanted.softmax(1)

    def centred(values: Tensor) -> Tensor:
        return values - (weights * values).sum(1, keepdim=True)

    errors = found - wanted
    error = (errors - errors.mean(1, keepdim=True)).square().mean().sqrt() / trained.std(1).mean()
    matches, base_divergence, effect_error = int((file.tokens[:, 0] == trained.argmax(1)).sum()), None, None
    if untrained is not None:
        base = untrained.gather(1, file.tokens).double()
        base_divergence, change = _divergence(wanted, base), centred(wanted - base)
        if (size := (weights * change.square()).sum()) > 0:  # the file's change, projected on the adapter's
            effect_error = abs(float((weights * change * centred(found - base)).sum() / size) - 1)
    return Comparison(_divergence(wanted, found), float(error), matches, len(trained), base_divergence, effect_error)


def _divergence(wanted: Tensor, found: Tensor) -> float:
    p, q = (torch.cat((x.exp(), (1 - x.exp().sum(1, keepdim=True)).clamp(min=1e-6)), 1) for x in (wanted, found))
    p, q = (x.clamp(min=1e-30) / x.sum(1, keepdim=True) for x in (p, q))
    return float((p * (p / q).log()).sum(1).mean())
