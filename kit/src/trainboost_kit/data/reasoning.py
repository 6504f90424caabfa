"""An answer's reasoning, which a file may have in a column, in a field of the message, or in its text."""

from collections.abc import Mapping
from typing import Any

from trainboost_kit.data.fields import Example, RowError, as_text, is_blank
from trainboost_kit.data.forms import as_conversation
from trainboost_kit.data.messages import REASONING_KEYS, Message

REASONING_COLUMNS = ("reasoning_content", "reasoning")
THINK_START, THINK_END = "<think>", "</think>"

# Some data sets use the column to say whether the answer reasons, or how hard.
_SETTINGS = frozenset({"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"})


def split_reasoning(answer: Message) -> tuple[str, Message]:
    """Its reasoning, which may be empty, and the answer without it."""
    reasoning = next((answer[key] for key in REASONING_KEYS if isinstance(answer.get(key), str)), "")
    bare = {key: value for key, value in answer.items() if key not in REASONING_KEYS}
    if not reasoning and isinstance(content := answer.get("content"), str) and THINK_END in content:
        reasoning, _, rest = content.rpartition(THINK_END)
        bare["content"] = rest.lstrip("\n")
    return _without_tags(reasoning), bare


def with_reasoning(example: Example, columns: Mapping[str, Any], has_template: bool) -> Example:
    """The example as a conversation, with the column as its last answer's reasoning, unless that has its own."""
    if not (reasoning := _read_column(columns)):  # a row with a blank cell is templated, as those around it are
        return as_conversation(example) if has_template else example
    if not has_template:
        raise RowError(
            "has reasoning, but the model has no chat template to hold it. "
            "Add one with --chat_template_path, such as qwen3, or remove that column."
        )
    example = as_conversation(example)
    turns = example.get("messages") or example["completion"]
    last = max((at for at, each in enumerate(turns) if each["role"] == "assistant"), default=None)
    if last is not None and not (split := split_reasoning(turns[last]))[0]:
        turns[last] = split[1] | {REASONING_KEYS[0]: reasoning}
    return example


def _read_column(row: Mapping[str, Any]) -> str:
    for name in (each for each in REASONING_COLUMNS if not is_blank(row.get(each))):
        if isinstance(row[name], list | dict | bytes):
            raise RowError(f"has a {type(row[name]).__name__} in '{name}'. Make it text, or rename the column.")
        if (text := _without_tags(as_text(row[name]))).casefold() not in _SETTINGS:
            return text
    return ""


def _without_tags(reasoning: str) -> str:
    return reasoning.strip().removeprefix(THINK_START).removesuffix(THINK_END).strip()
