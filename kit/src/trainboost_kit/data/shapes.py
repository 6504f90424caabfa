"""Recognises the columns of a data set, and turns each row into one of TRL's shapes."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

Example = dict[str, Any]

TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths")

_CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "prompt", "query", "input")
_ANSWERS = ("output", "answer", "response", "completion")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_NAME_THEM = "Name the columns with --prompt_column and --completion_column, --messages_column or --dataset_text_field."


class RowError(ValueError):
    """What is wrong with a row or header, as the rest of a sentence whose subject is its place."""


class BlankCell(RowError):
    """The row has nothing in a column that it needs."""


@dataclass(frozen=True)
class Columns:
    """The columns that the user named."""

    prompt: tuple[str, ...] = ()
    completion: str | None = None
    messages: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Shape:
    kind: Literal["tokens", "messages", "prompt and completion", "question and answer", "text"]
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    """What joins the question, where a row has it."""
    as_chat: bool = True
    """Whether a question and its answer become a conversation, or stay plain text."""

    def uses(self, name: str) -> bool:
        chat = ("tools", "chat_template_kwargs")
        extras = {"tokens": TOKEN_COLUMNS, "text": (), "prompt and completion": chat}.get(self.kind, ("system", *chat))
        return canonical(name) in (*self.needed, *self.optional, *extras)

    def convert(self, row: Mapping[str, Any]) -> Example | None:
        """`row` has canonical names. An empty one gives None."""
        blank = [name for name in self.needed if _is_blank(row.get(name))]
        if blank and all(_is_blank(value) for value in row.values()):
            return None
        for name in blank:
            raise BlankCell(f"'{name}'") if name in row else RowError(f"has no '{name}'. Add it, or remove the row.")
        if self.kind == "tokens":
            return {name: _integers(name, row[name]) for name in TOKEN_COLUMNS if name in row}
        if self.kind == "text":
            return {"text": _text(row, self.needed[0])}
        example = self._conversation(row) if self.kind == "messages" else self._pair(row)
        opening = next(iter(example.values()))
        if isinstance(opening, list):
            if not _is_blank(row.get("system")) and self.uses("system") and opening[0]["role"] != "system":
                opening.insert(0, {"role": "system", "content": _text(row, "system")})
            example["tools"] = _parsed(row, "tools") or None
            example["chat_template_kwargs"] = _parsed(row, "chat_template_kwargs") or {}
        return example

    def _conversation(self, row: Mapping[str, Any]) -> Example:
        return {"messages": _messages(self.needed[0], _parsed(row, self.needed[0]))}

    def _pair(self, row: Mapping[str, Any]) -> Example:
        question, answer = self.needed
        asked = [question, *(name for name in self.optional if not _is_blank(row.get(name)))]
        is_turns = [isinstance(row[name], list) for name in self.needed]
        prompt = row[question] if is_turns[0] else "\n\n".join(_text(row, name) for name in asked)
        completion = row[answer] if is_turns[1] else _text(row, answer)
        if not any(is_turns) and self.kind == "prompt and completion":
            return {"prompt": prompt, "completion": completion}
        if not any(is_turns) and not self.as_chat:
            system = "" if _is_blank(row.get("system")) else f"{_text(row, 'system')}\n\n"
            return {"prompt": f"{system}{prompt}\n", "completion": completion}
        return {
            "prompt": _messages(question, prompt if is_turns[0] else [{"role": "user", "content": prompt}]),
            "completion": _messages(
                answer, completion if is_turns[1] else [{"role": "assistant", "content": completion}]
            ),
        }


@lru_cache(maxsize=1024)
def canonical(name: object) -> str:
    """A column's name, whatever its letter case and spaces."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().casefold())


def find_shape(names: Sequence[str], columns: Columns, as_chat: bool = True) -> Shape:
    known = [canonical(name) for name in names]
    listed = f"has the columns {', '.join(repr(str(name)[:40]) for name in names[:20])}"
    shape = _named_shape(columns, known) or _usual_shape(set(known), listed)
    for name in (*shape.needed, *(shape.optional if columns.prompt else ())):
        if name not in known:
            raise RowError(f"{listed}, and no '{name}'. Check the name.")
    for name in known:
        if known.count(name) > 1 and shape.uses(name):
            raise RowError(f"has two columns named '{name}'. Rename one.")
    return replace(shape, as_chat=as_chat)


def is_header(names: Sequence[str], columns: Columns) -> bool:
    known = {canonical(name) for name in names}
    if named := _named_shape(columns, known):
        return set(named.needed) <= known
    has_pair = not known.isdisjoint(_QUESTIONS) and not known.isdisjoint(_ANSWERS)
    return has_pair or not known.isdisjoint(("input_ids", "text", *_CONVERSATIONS))


def _named_shape(columns: Columns, known: Collection[str]) -> Shape | None:
    if columns.prompt:
        question, *more = map(canonical, columns.prompt)
        return Shape("question and answer", (question, canonical(columns.completion)), tuple(more))
    if columns.messages:
        return Shape("messages", (canonical(columns.messages),))
    if columns.text == "text" and "text" not in known:  # files for `trl sft` spell out this default
        return None
    return Shape("text", (canonical(columns.text),)) if columns.text else None


def _usual_shape(known: set[str], listed: str) -> Shape:
    if "input_ids" in known:
        return Shape("tokens", ("input_ids",))
    if {"prompt", "completion"} <= known:
        return Shape("prompt and completion", ("prompt", "completion"))
    for name in _CONVERSATIONS:
        if name in known:
            return Shape("messages", (name,))
    questions, answers = ([name for name in names if name in known] for names in (_QUESTIONS, _ANSWERS))
    if not (questions and answers):
        if "text" in known:
            return Shape("text", ("text",))
        raise RowError(f"{listed}, which make no known shape. {_NAME_THEM}")
    # Alpaca's own `text` repeats its other columns.
    has_rival_text = "text" in known and questions[0] != "instruction"
    if len(answers) > 1 or len(set(questions) - {"input"}) > 1 or has_rival_text:
        raise RowError(f"{listed}, which can be read in several ways. {_NAME_THEM}")
    more = tuple(name for name in ("input", "context") if name != questions[0])
    return Shape("question and answer", (questions[0], answers[0]), more)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def _text(row: Mapping[str, Any], name: str) -> str:
    if isinstance(value := row[name], list | dict | bytes):
        raise RowError(f"has a {type(value).__name__} in '{name}', where text belongs. {_NAME_THEM}")
    return str(value)


def _parsed(row: Mapping[str, Any], name: str) -> Any:
    """A table's cell holds a list as JSON."""
    if not isinstance(value := row.get(name), str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError):
        raise RowError(f"has no valid JSON in '{name}'. Fix it, or remove the row.") from None


def _integers(name: str, values: Any) -> list[int]:
    values = _parsed({name: values}, name)
    if not (isinstance(values, list) and all(isinstance(each, int) and -100 <= each < 2**31 for each in values)):
        raise RowError(f"must have a list of token numbers in '{name}'. Fix it, or remove the row.")
    return [int(each) for each in values]


def _messages(name: str, turns: Any) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not turns or not all(isinstance(each, dict) for each in turns):
        raise RowError(f"must have a list of messages in '{name}', each with a role and content.")
    messages = []
    for number, turn in enumerate(turns, 1):
        rest = {canonical(key): value for key, value in turn.items() if value is not None}
        role, content = rest.pop("role", None) or rest.pop("from", None), rest.pop("content", rest.pop("value", None))
        if not isinstance(role, str) or (content is None and "tool_calls" not in rest):
            lacking = "content" if isinstance(role, str) else "role"
            raise RowError(f"has no {lacking} in message {number} of '{name}'. Add it, or remove the row.")
        content = content if isinstance(content, list | dict) else "" if content is None else str(content)
        messages.append({"role": _ROLES.get(canonical(role), canonical(role)), "content": content, **rest})
    return messages
