"""What the commands need to know of a training method."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from datasets import Dataset
from peft import PeftConfig
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from trl import ScriptArguments

from trainboost import ConfigurationError
from trainboost.errors import suggest
from trainboost_cli.methods.tokenizing import in_batches
from trainboost_kit.compat.trl import trained_tokens
from trainboost_kit.contracts.capabilities import Workload
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.tasks import Task
from trainboost_kit.models.saved import SavedModel

# Flags that concern only logging, evaluation, speed or where a model is.
_HARMLESS = re.compile(
    r"log_.*|vllm_(server|group|gpu|enable|tensor|mode).*|precompute_.*|.*_init_kwargs|.*_eval|num_completions_to_print"
    r"|dataset_num_proc|pad_to_multiple_of|padding_free|activation_offloading|trust_remote_code|cache_implementation"
)


class TokenRow(NamedTuple):
    """A row as the trainer will tokenise it, but uncut."""

    prompt: list[int]
    answers: Mapping[str, list[int]]
    """By what each is to the method, such as "chosen"."""
    label: str = ""
    extra: object = None
    """Whatever else decides what is learned."""


class Passes(NamedTuple):
    """What a step runs, for its memory."""

    sequences: int = 1
    """For each row of a batch."""
    has_reference: bool = False
    rollouts: int = 0
    """Completions that one device generates at once."""
    prompts: int = 0
    """Those that all devices take for that."""


class OtherModel(NamedTuple):
    """A teacher or a reward model, not yet loaded."""

    saved: SavedModel
    options: Mapping[str, Any]
    """For `from_pretrained`."""


class Parts(NamedTuple):
    """What a trainer is built from."""

    model: Model
    args: TrainingArguments
    train: Any
    held_out: Any
    """Rows, or a dictionary of each source's."""
    processor: Any
    peft_config: PeftConfig | None
    other_models: Mapping[str | None, tuple[PreTrainedModel, PreTrainedTokenizerBase]]
    functions: Sequence[Callable[..., Any]]


class Method:
    name: ClassVar[str]
    """That of its command."""
    config_class: ClassVar[type[TrainingArguments]]
    trainer_class: ClassVar[type[Trainer]]
    script_class: ClassVar[type[ScriptArguments]] = ScriptArguments
    task: ClassVar[Task]
    """What it reads from each row."""
    workloads: ClassVar[frozenset[Workload]] = frozenset()
    scores: ClassVar[int] = 0
    """For a model that scores whole texts, its outputs, unless the data's labels decide."""
    drops_long_rows: ClassVar[bool] = False
    """Whether rows over --max_length are left out, and not cut."""
    least_rows: ClassVar[int] = 1
    """In a microbatch."""
    least_loss: ClassVar[float] = 1e-12
    """For a loss whose terms cancel, their size. Two such losses are compared on that scale."""
    figures: ClassVar[Mapping[str, str]] = {"loss": "loss"}
    """What the progress bar and the held-out lines show, with the trainer's names for it."""
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The report's charts beside that of the loss, with patterns for the trainer's names of their lines."""

    @property
    def is_supervised(self) -> bool:
        """Whether it trains on labelled tokens, which can be packed, masked and added to the vocabulary."""
        return self.task == "answers"

    @property
    def generates(self) -> bool:
        return Workload.ROLLOUTS in self.workloads

    @property
    def update_flags(self) -> list[str]:
        """Those of its own flags that change what is learned, which a resume must keep."""
        common = {each.name for kind in (TrainingArguments, ScriptArguments) for each in dataclasses.fields(kind)}
        names = (each.name for kind in (self.config_class, self.script_class) for each in dataclasses.fields(kind))
        return [name for name in names if name not in common and not _HARMLESS.fullmatch(name)]

    def check(self, script: ScriptArguments, args: TrainingArguments, is_evaluated: bool) -> None:
        """Raise for flags that the trainer would refuse only once the weights are loaded."""

    def template(self, processor: Any, args: TrainingArguments) -> str | None:
        """The chat template that the trainer uses in place of the tokenizer's own, if any."""
        return None

    def tokenize(self, rows: Dataset, processor: Any, args: TrainingArguments) -> Dataset:
        """With the trainer's own code, so that it finds the result in the cache. Uncut, and without a model."""
        raise NotImplementedError

    def token_rows(self, rows: Dataset, processor: Any, args: TrainingArguments) -> Iterator[TokenRow]:
        """For the summary of a method that isn't supervised."""
        raise NotImplementedError

    def row_numbers(self, rows: Dataset, args: TrainingArguments) -> Sequence[int] | None:
        """For each of the `token_rows`, the row that it was made from, unless they go one to one."""
        return None

    def find_labels(self, train: Any, held_out: Any, known: Sequence[str], rules: int) -> Sequence[str]:
        """The names of the model's scores, if the data gives them. Those of a model that has some are `known`."""
        return ()

    def passes(self, args: TrainingArguments) -> Passes:
        return Passes()

    def other_models(self, script: ScriptArguments, args: TrainingArguments) -> dict[str | None, OtherModel]:
        """Its teachers or its reward model, checked."""
        return {}

    def functions(
        self, script: ScriptArguments, args: TrainingArguments, rows: Any, processor: Any
    ) -> list[Callable[..., Any]]:
        """The reward functions, each tried on the first of the rows."""
        return []

    def build(self, parts: Parts) -> Trainer:
        return self._trainer(parts)

    def seen_tokens(self, trainer: Trainer) -> int:
        """The real tokens so far, over all ranks."""
        return trained_tokens(trainer)

    def _trainer(self, parts: Parts, **more: Any) -> Trainer:
        return self.trainer_class(
            parts.model,
            args=parts.args,
            train_dataset=in_batches(parts.train),
            eval_dataset=in_batches(parts.held_out),
            processing_class=parts.processor,
            peft_config=parts.peft_config,
            **more,
        )


def check_choices(args: TrainingArguments, *flags: str) -> None:
    """For flags whose values TRL lists only in their help, and checks at the first step."""
    helps = {each.name: each.metadata.get("help", "") for each in dataclasses.fields(args)}
    for flag in flags:
        known, given = list(dict.fromkeys(re.findall(r"""`['"](\w+)['"]`""", helps[flag]))), getattr(args, flag)
        for value in given if isinstance(given, list) else [given]:
            check_value(flag, value, known or [value])


def check_value(flag: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise ConfigurationError(f"--{flag} can't be '{value}'. {suggest(value, known)}")


def check_reference(args: TrainingArguments) -> None:
    if args.sync_ref_model and getattr(args, "precompute_ref_log_probs", False):
        raise ConfigurationError("--sync_ref_model changes the reference, so it can't be precomputed. Drop one flag.")
