"""Proves that the chat template shows every message. Templates skip what they don't know, and raise nothing."""

import json
from collections import Counter
from typing import Any

from transformers import ProcessorMixin
from trl import prepare_multimodal_messages

from trainboost import ConfigurationError
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import REASONING_KEYS, UNTRAINED, Message

_MOST_LOST = 0.05
_SIDES = ("chosen", "rejected")
_END_OF_REASONING = "</think>"
# Without these, the messages still read as they should.
_TOOLS, _REASONING = "tool definitions", "reasoning fields"


def turns_of(example: Example) -> list[Message]:
    """Empty for a row that is no conversation."""
    parts = [example.get(name) for name in ("messages", "prompt", "completion", *_SIDES)]
    return [message for part in parts if isinstance(part, list) for message in part]


class Template:
    """The chat template as the trainer applies it. `text` replaces the processor's own."""

    def __init__(self, processor: Any, text: str | None) -> None:
        self.processor, self.text = processor, text

    def render(self, messages: list[Message], example: Example, tokenize: bool = False) -> Any:
        is_processor = isinstance(self.processor, ProcessorMixin)
        rendered = self.processor.apply_chat_template(
            prepare_multimodal_messages(messages, example.get("images")) if is_processor else messages,
            chat_template=self.text,
            tools=example.get("tools"),
            tokenize=tokenize,
            return_dict=False,
            **example.get("chat_template_kwargs", {}),
        )
        return rendered[0] if tokenize and is_processor else rendered

    def __repr__(self) -> str:
        return repr(self.text or self.processor.chat_template)


class TemplateCheck:
    """Renders each row with a mark on each piece of text, and leaves the row out if a mark is missing."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._rows = self._lost = self.untrained = 0
        self._first_loss = ""
        self._unshown: Counter[str] = Counter()

    def __call__(self, example: Example, place: str) -> Example | None:
        if not (messages := turns_of(example)):
            return example
        self._rows += 1
        missing = self._missing(example)
        if missing and any("tool_calls" in each for each in messages):  # a few templates join arguments as text
            quoted = _with_arguments_as_text(example)
            if len(fewer := self._missing(quoted)) < len(missing):
                example, missing = quoted, fewer
        self._unshown.update({_TOOLS, _REASONING}.intersection(missing))
        if lost := [each for each in missing if each not in (_TOOLS, _REASONING)]:
            self._lost += 1
            self._first_loss = self._first_loss or f"The first is {place}, where it {lost[0]}."
            return None
        self.untrained += sum(UNTRAINED in each for each in messages)
        return example

    def conclude(self) -> list[str]:
        """Notes on the rows so far. Raises if so many are lost that the template must be the wrong one."""
        loss = f"The chat template drops text from {self._lost:,} of {self._rows:,} rows. {self._first_loss}"
        if self._lost > _MOST_LOST * self._rows:
            raise ConfigurationError(f"{loss} Change those rows, or give --chat_template_path one that shows them.")
        notes = [f"{loss} They are left out."] if self._lost else []
        notes += [f"The chat template drops the {what} of {count:,} rows." for what, count in self._unshown.items()]
        if self.untrained:
            notes.append(f"Messages with weight 0 are context, and are not trained: {self.untrained:,}.")
        return notes

    def _missing(self, example: Example) -> list[str]:
        """A pair is two conversations."""
        sides = [{**example, side: None} for side in _SIDES if side in example] or [example]
        return [meaning for side in sides for meaning in self._missing_from(side)]

    def _missing_from(self, example: Example) -> list[str]:
        marks, messages = _Marks(), turns_of(example)
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
        marked = [marks.message(each, at + 1, is_current=at > last_question) for at, each in enumerate(messages)]
        tools = [marks.named(each, _TOOLS) if "function" in each else each for each in example["tools"] or ()]
        try:
            text = self._template.render(marked, {**example, "tools": tools or None})
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())
            return [f"fails ({cause})"] * (len(marks.meanings) + 1)
        return [meaning for mark, meaning in marks.meanings.items() if mark not in text]


class _Marks:
    def __init__(self) -> None:
        self.meanings: dict[str, str] = {}

    def text(self, text: str, meaning: str) -> str:
        if not text.strip():
            return text
        mark = f"zq{len(self.meanings)}qz"
        self.meanings[mark] = meaning
        return text + mark

    def named(self, item: dict[str, Any], meaning: str) -> dict[str, Any]:
        """A tool, or a call of one."""
        function = {**item["function"], "name": self.text(item["function"].get("name", ""), meaning)}
        if arguments := function.get("arguments"):
            mark = self.text("x", meaning)
            function["arguments"] = arguments + mark if isinstance(arguments, str) else {**arguments, mark: mark}
        return {**item, "function": function}

    def message(self, message: Message, number: int, is_current: bool) -> Message:
        """Templates drop the reasoning of earlier turns on purpose, so only that of a current one is marked."""
        marked, content = dict(message), message["content"]
        meaning = f"drops message {number}, whose role is '{message['role']}'"
        if isinstance(content, str):
            reasoning, end, rest = content.rpartition(_END_OF_REASONING)
            if is_current and reasoning.strip() != "<think>":
                reasoning = self.text(reasoning, f"drops the reasoning in message {number}")
            marked["content"] = reasoning + end + self.text(rest, meaning)
        else:
            marked["content"] = [
                {**each, "text": self.text(each["text"], meaning)} if "text" in each else each for each in content
            ]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self.named(each, f"drops a tool call in message {number}") for each in calls]
        for key in REASONING_KEYS if is_current else ():
            if isinstance(message.get(key), str):
                marked[key] = self.text(message[key], _REASONING)
        return marked


def _with_arguments_as_text(example: Example) -> Example:
    example = json.loads(json.dumps(example, default=str))
    for message in turns_of(example):
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return example
