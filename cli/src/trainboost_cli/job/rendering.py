"""Checks that the chat template renders every message. Templates silently skip what they don't know."""

import json
from typing import Any

from transformers import ProcessorMixin
from trl import prepare_multimodal_messages

from trainboost_kit.data.data_loss import DataLoss, LossReason
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import REASONING_KEYS, WEIGHT_KEY, Message

_SIDES = ("chosen", "rejected")
_END_OF_REASONING = "</think>"
# Without these, the messages still read as they should.
_TOOLS, _REASONING = "tool definitions", "reasoning fields"
_CURE = "Change those rows, or give --chat_template_path one that shows them."
_DROPS_TEXT = LossReason("The chat template drops text from", _CURE)
_DROPS = {what: LossReason(f"The chat template drops the {what} of", _CURE) for what in (_TOOLS, _REASONING)}


def turns_of(example: Example) -> list[Message]:
    """All the messages of an example. Empty if it isn't a conversation."""
    parts = [example.get(name) for name in ("messages", "prompt", "completion", *_SIDES)]
    return [message for part in parts if isinstance(part, list) for message in part]


def start_token(processor: Any) -> str:
    """The token that the tokenizer puts before any text, or an empty string."""
    tokenizer = getattr(processor, "tokenizer", processor)
    first, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"][:1] for adds in (True, False))
    return tokenizer.convert_ids_to_tokens(first)[0] if first != bare else ""


def without_start(example: Example, token: str) -> Example:
    """Strip the start token from text that a template has rendered, since the tokenizer will add it again."""
    for name in ("prompt",) if "prompt" in example else ("text", *_SIDES):
        if isinstance(text := example.get(name), str) and text.lstrip().startswith(token):
            example = example | {name: text.lstrip().removeprefix(token)}
    return example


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

    def __init__(self, template: Template, data_loss: DataLoss) -> None:
        self._template, self._data_loss, self.untrained = template, data_loss, 0

    def __call__(self, example: Example, place: str) -> Example | None:
        if not (messages := turns_of(example)):
            return example
        missing = self._missing(example)
        if missing and any("tool_calls" in each for each in messages):  # a few templates join arguments as text
            quoted = _with_arguments_as_text(example)
            if len(fewer := self._missing(quoted)) < len(missing):
                example, missing = quoted, fewer
        if lost := [each for each in missing if each not in _DROPS]:
            self._data_loss.add(place, _DROPS_TEXT, lost[0])
            return None
        if missing:
            self._data_loss.add(place, _DROPS[missing[0]])
        self.untrained += sum(WEIGHT_KEY in each for each in messages)
        return example

    def conclude(self) -> list[str]:
        """Notes on the rows so far."""
        notes = [f"{note} They are left out." for note in self._data_loss.notes(_DROPS_TEXT)]
        notes += self._data_loss.notes(*_DROPS.values())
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
