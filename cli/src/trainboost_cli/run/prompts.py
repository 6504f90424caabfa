"""Reads the file of prompts that `generate` answers. Any answers or labels in it are only passed on."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_kit.data.examples import Reader, check_file, format_of
from trainboost_kit.data.fields import WHOLE_ROW, Example, RowError, as_text, canonical, is_blank, parse_json
from trainboost_kit.data.messages import read_tools
from trainboost_kit.data.text import find_encoding, read_lines


def read_prompts(path: Path, flags: Mapping[str, Any], is_classifier: bool) -> list[Example]:
    flags = {**flags, "completion_column": None}  # so that training's flags serve
    if format_of(path) in (None, "text"):
        lines = read_lines(path, Reader.from_flags(flags, "prompts").encoding or find_encoding(path))
        examples = [{"prompt": line.removesuffix("\n")} for line in lines if line.strip()]
    else:
        check_file(path)
        examples = (is_classifier and _labelled_texts(path, flags)) or _prompts(path, flags, is_classifier)
    if not examples:
        raise ConfigurationError(f"{path} holds no prompt. Put one on each line.")
    return examples


def _labelled_texts(path: Path, flags: Mapping[str, Any]) -> list[Example]:
    with suppress(ConfigurationError):  # it has no labels, and reads as prompts
        rows = _all_rows(path, Reader.from_flags(flags, "classes"))
        return [{"prompt": row.pop("text"), **row} for row in rows]
    return []


def _prompts(path: Path, flags: Mapping[str, Any], is_classifier: bool) -> list[Example]:
    names = flags["prompt_column"] or flags["dataset_text_field"]
    flags = {**flags, "prompt_column": names, "dataset_text_field": None}
    try:
        examples = _all_rows(path, Reader.from_flags(flags, "prompts and columns"))
    except ConfigurationError:
        with suppress(ConfigurationError):  # preference pairs may hold their prompt in both answers
            return _all_rows(path, Reader.from_flags(flags, "pairs"))
        raise
    for number, example in enumerate(examples, 1):
        others = {canonical(name): value for name, value in example[WHOLE_ROW].items() if not is_blank(value)}
        if not (names or flags["messages_column"]):  # a column of this name is the prompt, and no other column
            example[WHOLE_ROW] = {name: each for name, each in example[WHOLE_ROW].items() if name != "prompt"}
        try:
            example["tools"] = read_tools(others.get("tools") or others.get("functions"))
            example["chat_template_kwargs"] = parse_json(others.get("chat_template_kwargs"), "chat_template_kwargs")
            if not isinstance(example["chat_template_kwargs"] or {}, dict):
                raise RowError("has no JSON object in 'chat_template_kwargs'. Fix it, or remove the row.")
        except RowError as error:
            raise ConfigurationError(f"Row {number} of {path} {error}") from None
        if is_classifier and "text_pair" in others:
            example["text_pair"] = as_text(others["text_pair"])
    return examples


def _all_rows(path: Path, reader: Reader) -> list[Example]:
    """Unlike training, this may leave no row out."""
    reader.keeps_row = True
    rows = list(reader.read_file(path))
    for _, loss in reader.data_loss.groups():
        raise ConfigurationError(f"Can't answer {loss.first}. Give that row a prompt, or remove it.")
    return rows
