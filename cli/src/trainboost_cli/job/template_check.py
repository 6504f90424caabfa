"""Checks that the chat template renders every message. Templates silently skip what they don't know."""

import json
from contextlib import suppress
from typing import Any

from trainboost_cli.job.reasoning import ReasoningForm
from trainboost_cli.job.rendering import SIDES, Template, turns_of
from trainboost_cli.job.served_answers import SEVERAL_CONTEXTS, ServedAnswers
from trainboost_kit.data.data_loss import DataLoss, LossReason
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import REASONING_KEYS, WEIGHT_KEY, Message
from trainboost_kit.data.pictures import IMAGES
from trainboost_kit.data.reasoning import THINK_END, THINK_START, split_reasoning

# Without these, the messages still read as they should.
_TOOLS, _REASONING = "tool definitions", "reasoning fields"
_CURE = "Change those rows, or give --chat_template_path one that shows them."
_DROPS_TEXT = LossReason("The chat template drops text from", _CURE)
_DROPS = {
    what: LossReason(
        f"The chat template drops the {what} of",
        "Give --chat_template_path one that shows them, such as qwen3, or remove them.",
    )
    for what in (_TOOLS, _REASONING)
}


class TemplateCheck:
    """Renders each row with a mark on each piece of text, and leaves the row out if a mark is missing."""

    def __init__(self, template: Template, data_loss: DataLoss, trains_reasoning: bool = False) -> None:
        """With `trains_reasoning`, each answer of a row without pictures will be rendered by `ReasoningForm`."""
        self._template, self._data_loss, self.untrained = template, data_loss, 0
        self._form = ReasoningForm(template) if trains_reasoning else None
        self._served = ServedAnswers(template) if trains_reasoning else None

    def __call__(self, example: Example, place: str) -> Example | None:
        if not (messages := turns_of(example)):
            return example
        if self._form and any(split_reasoning(each)[0] for each in messages if each["role"] == "assistant"):
            example = self._form.with_thinking_on(example)
        missing = self._missing(example)
        if missing and any("tool_calls" in each for each in messages):
            other = _with_arguments_as_text(example)
            if len(fewer := self._missing(other)) < len(missing):
                example, missing = other, fewer
        if lost := [each for each in missing if each not in _DROPS]:
            self._data_loss.add(place, _DROPS_TEXT, lost[0])
            return None
        if missing:
            self._data_loss.add(place, _DROPS[missing[0]])
        is_judged = "rejected" in example or "label" in example
        if (served := self._served(example) if self._served and is_judged else example) is None:
            self._data_loss.add(place, SEVERAL_CONTEXTS)
            return None
        self.untrained += sum(WEIGHT_KEY in each for each in messages)
        return served

    def conclude(self) -> list[str]:
        """Notes on the rows so far."""
        notes = [f"{note} They are left out." for note in self._data_loss.notes(_DROPS_TEXT, SEVERAL_CONTEXTS)]
        notes += self._data_loss.notes(*_DROPS.values())
        if self.untrained:
            notes.append(f"Messages with weight 0 are context, and are not trained: {self.untrained:,}.")
        return notes

    def _missing(self, example: Example) -> list[str]:
        """A pair is two conversations."""
        sides = [{**example, side: None} for side in SIDES if side in example] or [example]
        return [meaning for side in sides for meaning in self._missing_from(side)]

    def _missing_from(self, example: Example) -> list[str]:
        marks, messages = _Marks(), turns_of(example)
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
        form = None if example.get(IMAGES) else self._form
        is_shown, answers = [at > last_question for at in range(len(messages))], []
        if form:  # any answer is rendered as the last one, in its branch
            for at, each in enumerate(messages):
                is_trained = at >= len(example.get("prompt") or ()) and WEIGHT_KEY not in each
                is_shown[at] = is_trained and (is_shown[at] or not form.is_held) and not form.is_dropped(each)
                answers += [at] * (is_trained and each["role"] == "assistant")
        marked = [marks.message(each, at + 1, is_shown[at]) for at, each in enumerate(messages)]
        tools = [marks.named(each, _TOOLS) if "function" in each else each for each in example["tools"] or ()]
        try:
            text = self._template.render(marked, example := {**example, "tools": tools or None})
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())
            return [f"fails ({cause})"] * (len(marks.meanings) + 1)
        missing = [mark for mark in marks.meanings if mark not in text]
        while missing and answers:  # what later turns hide, such as gpt-oss's plan for a call, is in a branch
            with suppress(Exception):
                text = self._template.render(marked[: answers.pop() + 1], example)
            missing = [mark for mark in missing if mark not in text]
        return [marks.meanings[mark] for mark in missing]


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

    def message(self, message: Message, number: int, shows_reasoning: bool) -> Message:
        """Templates drop the reasoning of earlier turns on purpose, so it is marked only where it must show."""
        marked, content = dict(message), message["content"]
        meaning = f"drops message {number}, whose role is '{message['role']}'"
        if isinstance(content, str):
            reasoning, end, rest = content.rpartition(THINK_END)
            if shows_reasoning and reasoning.strip() != THINK_START:
                reasoning = self.text(reasoning, f"drops the reasoning in message {number}")
            marked["content"] = reasoning + end + self.text(rest, meaning)
        elif content:
            marked["content"] = [
                {**each, "text": self.text(each["text"], meaning)} if "text" in each else each for each in content
            ]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self.named(each, f"drops a tool call in message {number}") for each in calls]
        for key in REASONING_KEYS if shows_reasoning else ():
            if isinstance(message.get(key), str):
                marked[key] = self.text(message[key], _REASONING)
        return marked


def _with_arguments_as_text(example: Example) -> Example:
    """A few templates join a call's arguments as text."""
    example = json.loads(json.dumps(example, default=str))
    for message in turns_of(example):
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return example
