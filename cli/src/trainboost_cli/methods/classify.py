"""Sequence classification, under plain `Trainer`."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from datasets import Dataset, Features, List, Value
from peft import get_peft_model
from transformers import DataCollatorWithPadding, EvalPrediction, Trainer, TrainingArguments, set_seed
from trl import ScriptArguments

from trainboost import ConfigurationError
from trainboost_cli.methods.method import Method, Parts, TokenRow
from trainboost_cli.methods.tokenizing import cache_key
from trainboost_kit.contracts.capabilities import Workload
from trainboost_kit.models.classifiers import unnamed_labels

_FEW_LABELS = 20


@dataclass
class ClassifyConfig(TrainingArguments):
    """The flags of `Trainer`, and those with which TRL's commands load a model and cut a row."""

    learning_rate: float = field(default=1e-4, metadata={"help": "The initial learning rate."})
    logging_steps: float = field(default=10, metadata={"help": "Log after this many steps."})
    bf16: bool | None = field(default=None, metadata={"help": "Use bfloat16 autocast. By default, where it is fast."})
    max_length: int | None = field(default=1024, metadata={"help": "Texts are cut to this many tokens."})
    trust_remote_code: bool = field(default=False, metadata={"help": "Run the code that comes with the model."})
    model_init_kwargs: dict[str, Any] | str | None = field(default=None, metadata={"help": "For `from_pretrained`."})

    def __post_init__(self) -> None:
        if isinstance(self.model_init_kwargs, str):
            self.model_init_kwargs = json.loads(self.model_init_kwargs)
        super().__post_init__()


class Classify(Method):
    name, config_class, trainer_class, task = "classify", ClassifyConfig, Trainer, "classes"
    workloads = frozenset({Workload.CLASSIFICATION})
    scores = 2
    figures: ClassVar[Mapping[str, str]] = {"loss": "loss", "accuracy": "accuracy"}
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {"Accuracy": ("accuracy",)}

    def check(self, script: ScriptArguments, args: ClassifyConfig, is_evaluated: bool) -> None:
        if script.dataset_streaming:
            raise ConfigurationError("A classifier must know every label in advance. Drop --dataset_streaming.")

    def tokenize(self, rows: Dataset, processor: Any, args: ClassifyConfig) -> Dataset:
        """Cut by the tokenizer, which keeps any special token at the end."""
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenize = partial(tokenize_texts, tokenizer=tokenizer, limit=args.max_length)
        texts = [name for name in rows.column_names if name != "label"]
        features = dict.fromkeys(tokenize(rows[:1]), List(Value("int32"))) | {"label": Value("string")}
        key = cache_key(rows, tokenize_texts, tokenizer, limit=args.max_length)
        return rows.map(tokenize, batched=True, remove_columns=texts, features=Features(features), new_fingerprint=key)

    def token_rows(self, rows: Dataset, processor: Any, args: ClassifyConfig) -> Iterator[TokenRow]:
        tokenizer = getattr(processor, "tokenizer", processor)
        for batch in rows.iter(batch_size=1024):
            for ids, label in zip(tokenize_texts(batch, tokenizer, None)["input_ids"], batch["label"], strict=True):
                yield TokenRow(ids, {}, label)

    def find_labels(self, train: Dataset, held_out: Dataset | None, known: Sequence[str], rules: int) -> Sequence[str]:
        counts = Counter(train["label"])
        is_named = known and (known != unnamed_labels(len(counts)) or counts.keys() <= set(known))
        labels = known if is_named else sorted(counts, key=_natural_order)
        if strangers := sorted(counts.keys() - set(labels)):
            raise ConfigurationError(
                f"The model tells {_listed(labels)} apart, but the data has {_listed(strangers)} too. "
                "For other labels, start from a model that is no classifier yet."
            )
        if not is_named:
            _refuse_two_spellings(counts, rules)
        if len(labels) < 2:
            raise ConfigurationError(f"Every row to train on is labelled {_listed(labels)}. Add rows of another class.")
        if len(counts) > max(_FEW_LABELS, len(train) / 2):
            raise ConfigurationError(
                f"The {len(train):,} rows have {len(counts):,} different labels, such as {_listed(labels)}. "
                "Name a column of classes with --label_column."
            )
        if strangers := sorted(set(held_out["label"] if held_out else ()) - set(labels)):
            raise ConfigurationError(
                f"Held-out rows are labelled {_listed(strangers)}, as no row to train on is. "
                "Correct those labels, or add such rows to --data."
            )
        return labels

    def build(self, parts: Parts) -> Trainer:
        model, args, tokenizer = parts.model, parts.args, getattr(parts.processor, "tokenizer", parts.processor)
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # by it, the model finds each row's end
        tokenizer.padding_side = "right"
        numbers = model.config.label2id
        if parts.peft_config:
            set_seed(args.seed)
            model = get_peft_model(model, parts.peft_config)

        def prepared(rows: Any) -> Any:
            if rows is None or isinstance(rows, dict):
                return rows and {name: prepared(each) for name, each in rows.items()}
            rows = self.tokenize(rows, tokenizer, args)
            return rows.remove_columns("label").add_column("labels", [numbers[each] for each in rows["label"]])

        args.include_num_input_tokens_seen, args.label_names = "non_padding", ["labels"]
        trainer = Trainer(
            model,
            args,
            DataCollatorWithPadding(tokenizer),
            prepared(parts.train),
            prepared(parts.held_out),
            parts.processor,
            compute_metrics=_measure,
        )
        # Classifiers accept the step's number of labels, and ignore it. The trainer must average the batches itself.
        trainer.model_accepts_loss_kwargs = False
        return trainer

    def seen_tokens(self, trainer: Trainer) -> int:
        return trainer.state.num_input_tokens_seen


def tokenize_texts(batch: Mapping[str, list[str]], tokenizer: Any, limit: int | None) -> dict[str, Any]:
    """The two texts of a pair are joined in the tokenizer's way, or by an empty line if it has none."""
    encode = partial(tokenizer, truncation=limit is not None, max_length=limit, verbose=False)
    if "text_pair" not in batch:
        return {"input_ids": encode(batch["text"])["input_ids"]}
    has_separator = tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()
    found = encode(batch["text"], [each if has_separator or not each else f"\n\n{each}" for each in batch["text_pair"]])
    return {name: found[name] for name in ("input_ids", "token_type_ids")[: 1 + has_separator] if name in found}


def _measure(predictions: EvalPrediction) -> dict[str, float]:
    """The loss too, since the trainer's own counts the rows that fill a last batch."""
    found = predictions.predictions
    logits, labels = torch.tensor(found[0] if isinstance(found, tuple) else found), torch.tensor(predictions.label_ids)
    loss = torch.nn.functional.cross_entropy(logits.float(), labels)
    return {"loss": loss.item(), "accuracy": (logits.argmax(-1) == labels).float().mean().item()}


def _refuse_two_spellings(counts: Counter[str], rules: int) -> None:
    """They would silently become two classes."""
    seen: dict[str, str] = {}
    for label, _ in counts.most_common():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label
        plain = re.sub(r"^\+?(-?\d+)([.,]0+)?$", r"\1", plain) if rules > 1 else plain
        usual = seen.setdefault(plain, label)
        if usual != label:
            raise ConfigurationError(
                f"The labels {usual[:40]!r} and {label[:40]!r} look like one class. "
                "Spell them alike, or if they are two, give them names that differ more."
            )


def _natural_order(label: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d{1,18})", label)]


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:5]) + (" and others" if len(labels) > 5 else "")


METHOD = Classify()
