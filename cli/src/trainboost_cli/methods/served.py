"""Finds the context that an answer is served with, and the text that the model generates after it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from trainboost_cli.methods.trees import shared_length
from trainboost_kit.data.messages import Message
from trainboost_kit.data.reasoning import THINK_END, THINK_START, split_reasoning

Render = Callable[[list[Message], bool], str]
"""Applies a chat template to messages, with or without the generation prompt."""

_MARK, _QUESTION = "zq0qz", {"role": "user", "content": "?"}
_THOUGHTS = {THINK_START: f"\n{THINK_END}\n\n", "<|channel>thought": "<channel|>"}
_TAG = re.compile(r"\s*<[^<>]+>\s*")


class Turn(NamedTuple):
    context: str
    answer: str


def served_turn(render: Render, messages: list[Message]) -> Turn:
    """For the last of the messages."""
    earlier, reasoning = messages[:-1], split_reasoning(messages[-1])[0]
    context, whole = render(earlier, True), render(messages, False)
    if whole.startswith(context):
        return Turn(context, whole[len(context) :])
    history = _common(context, render(earlier, False))
    prompt = context[len(history) :]
    before = render([*earlier, {"role": "assistant", "content": _MARK}], False).rpartition(_MARK)[0]
    start = len(history)
    if not whole.startswith(history):  # as in gpt-oss, whose final answer removes the reasoning before it
        agreed, opening = _common(whole, before), _TAG.match(prompt)
        start = agreed.rfind(opening[0]) if opening and opening[0] in agreed else len(agreed)
    turn, header = whole[start:], _common(prompt, before[start:])
    if turn.startswith(prompt):
        return Turn(context, turn[len(prompt) :])
    for opener, closer in _THOUGHTS.items():
        if prompt.rstrip().endswith(opener):  # the model must close it, even if it has nothing to think
            answer = turn[len(_common(prompt.rpartition(opener)[0], turn)) :]
            thought, end, rest = answer.partition(closer.strip())
            return Turn(context, thought.rpartition(opener)[2].lstrip() + end + rest if end else closer + answer)
    if header == prompt or (reasoning and reasoning in turn):
        header = _common(prompt, turn)  # the prompt turns thinking off, so an answer that thinks can't follow it
        return Turn(history + header, turn[len(header) :])
    return Turn(context, turn[len(_common(header, turn)) :])


def after_last_turn(render: Render) -> str:
    """What a template adds only at the end of a conversation, after the token that ends the turn, as Phi-3's does."""
    answered = [_QUESTION, {"role": "assistant", "content": _MARK}]
    last, inner = (render(each, False).rpartition(_MARK)[2] for each in (answered, [*answered, _QUESTION]))
    end = _TAG.match(last)
    return last[end.end() :] if end and inner.startswith(end[0]) and not inner.startswith(last) else ""


def _common(text: str, other: str) -> str:
    """Their common start, without a part of a tag."""
    common = text[: shared_length(text, other)]
    return common if common == text else re.sub(r"<[^<>\s]*\Z", "", common)
