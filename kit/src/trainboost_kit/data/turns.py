"""Reads a prompt and its answers, for the methods that take them apart. Each may be text or messages."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainboost_kit.data.fields import BlankCell, Example, RowError, canonical, is_blank, parse_json
from trainboost_kit.data.messages import WEIGHT_KEY, Message, has_answer, read_history, read_messages, read_tools
from trainboost_kit.data.shapes import CONVERSATIONS, QUESTIONS, Columns, Shape, as_lines, read_text

Turns = str | list[Message]

# Single quotes too, so that Python's spelling of a list is refused, and not trained as text.
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:\s*["']""")
_JOINED = ("input", "context")


@dataclass(frozen=True)
class PromptShape(Shape):
    prompt: tuple[str, ...] = ()
    """The prompt's column, and those that are appended to it. Empty if the answers contain the prompt."""
    is_verbatim: bool = False
    """Whether the columns have TRL's own names, under which text gets no chat template."""

    def uses(self, name: str) -> bool:
        context = ("system", "history", "tools", "functions", "chat_template_kwargs")
        return canonical(name) in (*self.needed, *self.optional, *self.prompt, *context)

    def read_prompt(self, row: Mapping[str, Any]) -> Turns:
        first, *more = self.prompt
        if is_blank(row.get(first)):
            raise BlankCell(f"'{first}'")
        if first in CONVERSATIONS:
            return read_messages(parse_json(row[first], first), first)
        if isinstance(prompt := read_turns(row, first), list):
            return prompt
        return "\n\n".join([prompt, *(read_text(row, name) for name in more if not is_blank(row.get(name)))])

    def example(self, row: Mapping[str, Any], prompt: Turns, **answers: Turns) -> Example:
        """An example whose prompt and answers are all text, or else all messages."""
        system = None if is_blank(row.get("system")) else read_text(row, "system")
        history, request = read_history(row.get("history")), _request(row.get("input"))
        if isinstance(prompt, str) and all(isinstance(each, str) for each in answers.values()):
            if self.is_verbatim and not {"system", "history"} & row.keys():
                return {"prompt": prompt, **answers}
            if not self.as_chat:
                return {"prompt": as_lines([*(each["content"] for each in history), prompt], system), **answers}
        opening = [_weightless(each) for each in history + as_messages(prompt, "user")]
        if system and opening[0]["role"] != "system":
            opening.insert(0, {"role": "system", "content": system})
        return {
            "prompt": opening,
            **{name: _answer(name, turns) for name, turns in answers.items()},
            "tools": read_tools(row.get("tools") or row.get("functions") or request.get("tools")),
            "chat_template_kwargs": parse_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {},
        }


def read_turns(row: Mapping[str, Any], name: str) -> Turns:
    """Messages may be a list, one message alone, or either as JSON in a table's cell."""
    value = _request(row[name]).get("messages", row[name])
    if isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        value = parse_json(value, name)
    if isinstance(value, dict | list):
        return read_messages([value] if isinstance(value, dict) else value, name)
    return read_text(row, name)


def split_last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a conversation after the user's last message."""
    start = 1 + max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
    if not start:
        raise BlankCell("message from the user")
    return messages[:start], messages[start:]


def find_prompt(known: Collection[str], columns: Columns, also: Sequence[str] = ()) -> tuple[str, ...]:
    """The prompt's columns, if there are any. Those of `also` are tried last."""
    if named := columns.prompt or (columns.messages and (columns.messages,)):
        return tuple(map(canonical, named))
    questions = ["prompt"] if "prompt" in known else [name for name in (*QUESTIONS, "problem") if name in known]
    if len(set(questions) - {"input"}) > 1:
        raise RowError(f"has '{questions[0]}' and '{questions[1]}'. Name the prompt's with --prompt_column.")
    if questions and questions[0] != "prompt":
        return (questions[0], *(name for name in _JOINED if name != questions[0]))
    return tuple(questions or [name for name in (*CONVERSATIONS, *also) if name in known][:1])


def find_column(known: Collection[str], named: str | None, usual: Sequence[str]) -> str | None:
    return canonical(named) if named else next((name for name in usual if name in known), None)


def as_messages(turns: Turns, role: str) -> list[Message]:
    return turns if isinstance(turns, list) else [{"role": role, "content": turns}]


def _request(value: Any) -> Mapping[str, Any]:
    """OpenAI's pairs hold their prompt as a whole request, with its tools."""
    return value if isinstance(value, dict) and "messages" in value else {}


def _weightless(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != WEIGHT_KEY}


def _answer(name: str, turns: Turns) -> list[Message]:
    messages = as_messages(turns, "assistant")
    if not has_answer(messages):
        raise BlankCell(f"answer in '{name}', or an empty one")
    if any(WEIGHT_KEY in each for each in messages):
        raise RowError(f"has a message of weight 0 in '{name}', but this method scores whole answers. Remove it.")
    return messages
