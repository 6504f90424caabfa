"""What the methods share in which the model writes its own completions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import Trainer, TrainingArguments
from trl import prepare_multimodal_messages

from trainboost_cli.methods.method import Method, Parts, TokenRow
from trainboost_cli.methods.tokenizing import BATCH_ROWS, each_row, tokenize_all
from trainboost_cli.methods.toolbox import Toolbox
from trainboost_kit.compat.trl import allow_uneven_pictures
from trainboost_kit.compat.trl_rollouts import allow_stop_strings
from trainboost_kit.contracts.capabilities import Workload
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.data.fields import Example
from trainboost_kit.data.prompts import OTHER_COLUMNS

_STREAM_SAMPLE = 1000
_OWN = ("prompt", "images")


class OnlineMethod(Method):
    workloads = frozenset({Workload.SEQUENCE_LOSS, Workload.ROLLOUTS})

    def __init__(self, toolbox: Toolbox | None = None) -> None:
        self.toolbox = toolbox

    def token_rows(self, rows: Dataset, processor: Any, args: TrainingArguments) -> Iterator[TokenRow]:
        options = (args.chat_template_kwargs or {}) | {"add_generation_prompt": True}
        if self.toolbox and self.toolbox.schemas:
            options["tools"] = self.toolbox.schemas
        for batch in rows.select_columns(["prompt", OTHER_COLUMNS]).iter(BATCH_ROWS):
            found = tokenize_all(_tokenize_prompt, processor, [(prompt, options) for prompt in batch["prompt"]])
            for tokens, others in zip(found, batch[OTHER_COLUMNS], strict=True):
                yield TokenRow(tokens["input_ids"], {}, extra=others)

    def seen_tokens(self, trainer: Trainer) -> int:
        return trainer.state.num_input_tokens_seen

    def _trainer(self, parts: Parts, **more: Any) -> Trainer:
        is_named = isinstance(parts.held_out, dict)
        train, *others = with_own_columns(parts.train, *(parts.held_out.values() if is_named else [parts.held_out]))
        held_out = dict(zip(parts.held_out, others, strict=True)) if is_named else others[0]
        trainer = super()._trainer(parts._replace(train=train, held_out=held_out), **more)
        allow_stop_strings(trainer, causal_lm(trainer.accelerator.unwrap_model(trainer.model)))
        if "images" in (parts.train.column_names or ()):
            allow_uneven_pictures(trainer)
            models = (model for model, _ in parts.other_models.values())
            for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None), *models)):
                backbone = causal_lm(trainer.accelerator.unwrap_model(model)).base_model
                backbone.register_forward_pre_hook(_without_absent_pictures, with_kwargs=True)
        return trainer


def _tokenize_prompt(processor: Any, prompt: Any, **options: Any) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(prompt, str):
        return tokenizer(prompt)
    messages = prompt if processor is tokenizer else prepare_multimodal_messages(prompt)
    return tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, **options)


def _without_absent_pictures(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """A tower can't run on nothing, which is what a batch of text is left with."""
    pixels = inputs.get("pixel_values")
    if pixels is None or (pixels.any() if pixels.ndim == 5 else len(pixels)):  # Idefics pads with zeros
        return None
    return args, {name: value for name, value in inputs.items() if not name.startswith(("pixel_", "image_"))}


def with_own_columns(*splits: Any) -> list[Any]:
    """Each row has the prompt, and every other column that any row has. A missing value is None.

    They are spread out as each row is read, since Arrow would give all the values of a column one type.
    """
    names: dict[str, None] = {}
    converted = [rows for rows in splits if rows is not None and OTHER_COLUMNS in (rows.column_names or ())]
    for rows in converted:
        sample = rows if isinstance(rows, Dataset) else rows.take(_STREAM_SAMPLE)
        for row in each_row(sample.select_columns(OTHER_COLUMNS)):
            names |= dict.fromkeys(row[OTHER_COLUMNS])

    def spread(rows: Any) -> Any:
        if isinstance(rows, Dataset):
            return rows.with_transform(partial(_spread, list(names)))
        unused = [name for name in rows.column_names if name not in _OWN]
        return rows.map(partial(_spread, list(names)), batched=True, batch_size=1, remove_columns=unused)

    return [spread(rows) if any(rows is each for each in converted) else rows for rows in splits]


def _spread(names: Sequence[str], batch: Example) -> Example:
    own = {name: batch[name] for name in _OWN if name in batch}
    return own | {name: [each.get(name) for each in batch[OTHER_COLUMNS]] for name in names if name not in _OWN}
