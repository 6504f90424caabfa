"""What a run leaves beside its result, so that later commands open, prompt and check the model that was trained."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, Field

from trainboost_kit.models.files import find_file
from trainboost_kit.models.fingerprint import Fingerprint
from trainboost_kit.models.records import Record

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

    from trainboost_kit.contracts.head import Model

PromptForm = Literal["chat", "lines", "plain"]
"""In the chat template, with a line break after the question, or with nothing added."""
Forward = Callable[["Tensor"], "Tensor"]
"""From a batch of tokens to its logits."""

PROBE_TEXT = "12 + 30 = 42, and Paris is the capital of France."
DIVERGED_ADVICE = "Nothing was saved. Lower --learning_rate, and train again or resume from an earlier checkpoint."

_TOKENS, _COLUMNS, _NEW_TOKENS = 16, 24, 8
# For float32 and for 16 bits: the error that rounding may always cause, and the most that it ever does.
_ROUNDING = {True: (1e-4, 1e-2), False: (2e-2, 0.25)}


class LogitSample(BaseModel):
    """A few logits on a fixed text, so that it holds nothing of the training data."""

    tokens: list[int]
    columns: list[int]
    is_float32: bool
    trained: list[list[float]]
    untrained: list[list[float]]
    """With the adapter off. A later computation's distance from these is what rounding alone causes."""

    @classmethod
    def of(cls, model: "Model", forward: Forward, tokenizer: "PreTrainedTokenizerBase", is_float32: bool) -> Self:
        import torch

        from trainboost_kit.models.adapters import trained_token_ids
        from trainboost_kit.models.generation import require_finite

        new = trained_token_ids(model.active_peft_config)[:_NEW_TOKENS]
        tokens = [*tokenizer(PROBE_TEXT)["input_ids"][:_TOKENS], *new]
        trained, untrained = _both_logits(model, forward, tokens)
        if not (
            require_finite(trained, "The trained model", DIVERGED_ADVICE).isfinite().all()
            and untrained.isfinite().all()
        ):
            raise ValueError("they are not finite")  # JSON has no such numbers
        spread = torch.linspace(0, trained.shape[-1] - 1, _COLUMNS).long().tolist()
        columns = sorted({*spread, *new, *trained.argmax(-1).tolist()})
        values = {"trained": trained[:, columns].tolist(), "untrained": untrained[:, columns].tolist()}
        return cls(tokens=tokens, columns=columns, is_float32=is_float32, **values)

    def distance(self, forward: Forward) -> float:
        """The relative error of `forward` against the trained model's logits."""
        import torch

        return self._distance(forward(torch.tensor([self.tokens]))[0], self.trained)

    def difference(
        self, model: "Model", forward: Forward, is_float32: bool = True
    ) -> Literal["base", "adapter"] | None:
        """Which part of this model is not the one that was trained, if either. `is_float32` describes `forward`."""
        trained, untrained = _both_logits(model, forward, self.tokens)
        (least, most), rounding = _ROUNDING[self.is_float32 and is_float32], self._distance(untrained, self.untrained)
        if not rounding <= most:
            return "base"
        return None if self._distance(trained, self.trained) <= max(least, 3 * rounding) else "adapter"

    def _distance(self, logits: "Tensor", recorded: Sequence[Sequence[float]]) -> float:
        ours, theirs = (each - each.mean(-1, keepdim=True) for each in (logits[:, self.columns], logits.new(recorded)))
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
        # Rounding may send a token to another expert, which changes that one position entirely.
        return float(errors.mean() if self.is_float32 else errors.median())


class TrainingRecord(Record):
    file_name = "trainboost_trained.json"

    format_version: Literal[1] = 1
    prompt_form: PromptForm | None = None
    vocabulary: int | None = None
    """The vocabulary size, if training changed it."""
    logits: LogitSample | None = None
    labels: list[str] | None = None
    """A classifier's labels, in the order of its scores. An adapter has no config of its own to hold them."""
    takes_pairs: bool = False
    """Whether a classifier was trained on two texts at a time."""
    base: Fingerprint | None = None
    requested: str | None = None
    """A base on the hub as the run named it: NAME@REVISION."""
    revision: str | None = None
    """The commit that `requested` resolved to."""
    config_changes: dict[str, Any] = Field(default_factory=dict)
    """What the run set in the base's config."""
    other_models: dict[str, Fingerprint] = Field(default_factory=dict)
    """Teachers, a reward model, and the adapter that the run began from."""
    tools: list[str] = Field(default_factory=list)
    """The names of those that it could call."""

    @classmethod
    def of(cls, name: str, **hub: Any) -> Self:
        """The record in a folder or a hub repository, or an empty one."""
        path = find_file(name, cls.file_name, **hub)
        return cls.read(path) if path else cls()


def _both_logits(model: "Model", forward: Forward, tokens: list[int]) -> tuple["Tensor", "Tensor"]:
    import torch

    with torch.no_grad():
        trained = forward(torch.tensor([tokens]))[0].float().cpu()
        with model.disable_adapter():
            return trained, forward(torch.tensor([tokens]))[0].float().cpu()
