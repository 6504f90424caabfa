"""How far a file's next-token distributions are from the trained model's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_peft.quantizing.float32 import in_float32

LIKELIEST = 40


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Likeliest(NamedTuple):
    """A row for each token of the samples' answers, with the likeliest token first."""

    tokens: Tensor
    log_probs: Tensor


class Comparison(NamedTuple):
    divergence: float
    """KL, in nats for each token. The tokens that aren't among the likeliest count as one."""
    error: float
    """In the logits, as a share of their spread. It shows a fault even where every token is as likely as another."""
    agreeing: int
    places: int
    learned: float | None
    """The same divergence for the model with its adapter off."""
    survived: float | None
    """The share of the adapter's change to the log-probabilities that the file's have too."""

    def __str__(self) -> str:
        text = f"Divergence from the trained model: {self.divergence:.1e} nats a token"
        text += "" if self.learned is None else f", where the base's is {self.learned:.1e}"
        text += f". The likeliest token is the same at {self.agreeing} of {self.places} places."
        return text if self.survived is None else f"{text}\nOf what was learned, {self.survived:.0%} survived."


def log_probs(model: Model, samples: Sequence[Sample]) -> Tensor:
    """In float32, before each token of the answers."""
    found = []
    with in_float32(causal_lm(model), torch.device("cpu")):
        for prompt, answer in samples:
            tokens = torch.tensor([prompt + answer[:-1]])
            found.append(model(input_ids=tokens, use_cache=False, logits_to_keep=len(answer)).logits[0])
    return torch.cat(found).float().log_softmax(-1)


def compare(file: Likeliest, trained: Tensor, untrained: Tensor | None) -> Comparison:
    wanted, found = trained.gather(1, file.tokens).double(), file.log_probs.double()
    weights = wanted.softmax(1)

    def centred(values: Tensor) -> Tensor:
        return values - (weights * values).sum(1, keepdim=True)

    errors = found - wanted
    error = (errors - errors.mean(1, keepdim=True)).square().mean().sqrt() / trained.std(1).mean()
    agreeing, learned, survived = int((file.tokens[:, 0] == trained.argmax(1)).sum()), None, None
    if untrained is not None:
        base = untrained.gather(1, file.tokens).double()
        learned, change = _divergence(wanted, base), centred(wanted - base)
        if (size := (weights * change.square()).sum()) > 0:
            survived = float((weights * change * centred(found - base)).sum() / size)
    return Comparison(_divergence(wanted, found), float(error), agreeing, len(trained), learned, survived)


def _divergence(wanted: Tensor, found: Tensor) -> float:
    p, q = (torch.cat((x.exp(), (1 - x.exp().sum(1, keepdim=True)).clamp(min=1e-6)), 1) for x in (wanted, found))
    p, q = (x.clamp(min=1e-30) / x.sum(1, keepdim=True) for x in (p, q))
    return float((p * (p / q).log()).sum(1).mean())
