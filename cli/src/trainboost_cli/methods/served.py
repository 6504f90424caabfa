"""Finds the context that an answer is served with, and the text that the model generates after it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from trl.data_utils import common_prefix_length

from trainboost_kit.data.messages import Message
from trainboost_kit.data.reasoning import THINK_END, THINK_START, split_reasoning
from trainboost_kit.data.row_keys import text_of

Render = Callable[[list[Message], bool], str]
"""Applies a chat template to messages, with or without the generation prompt."""

MARK, QUESTION = "zq0qz", {"role": "user", "content": "?"}
"""For samples that show what a template does."""
THOUGHT_TAGS = {THINK_START: f"\n{THINK_END}\n\n", "<|channel>thought": "<channel|>"}
"""What opens reasoning and what closes it, in most templates and in Gemma 4's."""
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
    history = common_start(context, render(earlier, False))
    prompt = context[len(history) :]
    before = render([*earlier, {"role": "assistant", "content": MARK}], False).rpartition(MARK)[0]
    if earlier[-1]["role"] == "assistant" and before.endswith(text_of(earlier[-1:]).strip() or MARK):
        return Turn(context, whole[len(common_start(whole, before)) :])  # Gemma 4 joins two answers into one turn
    start = len(history)
    if not whole.startswith(history):  # as in gpt-oss, whose final answer removes the reasoning before it
        agreed, opening = common_start(whole, before), _TAG.match(prompt)
        start = agreed.rfind(opening[0]) if opening and opening[0] in agreed else len(agreed)
    turn, header = whole[start:], common_start(prompt, before[start:])
    if turn.startswith(prompt):
        return Turn(context, turn[len(prompt) :])
    for opener, closer in THOUGHT_TAGS.items():
        if prompt.rstrip().endswith(opener):  # the model must close it, even if it has nothing to think
            answer = turn[len(common_start(prompt.rpartition(opener)[0], turn)) :]
            thought, end, rest = answer.partition(closer.strip())
            return Turn(context, thought.rpartition(opener)[2].lstrip() + end + rest if end else closer + answer)
    if header == prompt or (reasoning and reasoning in turn):
        header = common_start(prompt, turn)  # the prompt turns thinking off, so an answer that thinks can't follow it
        return Turn(history + header, turn[len(header) :])
    return Turn(context, turn[len(common_start(header, turn)) :])


def after_last_turn(render: Render) -> str:
    """What a template adds only at the end of a conversation, after the token that ends the turn, as Phi-3's does."""
    answered = [QUESTION, {"role": "assistant", "content": MARK}]
    last, inner = (render(each, False).rpartition(MARK)[2] for each in (answered, [*answered, QUESTION]))
    end = _TAG.match(last)
    return last[end.end() :] if end and inner.startswith(end[0]) and not inner.startswith(last) else ""


def shows_all(text: str, messages: list[Message]) -> bool:
    """Whether it holds all that the messages say, unchanged and in order."""
    at = 0
    for message in messages:
        reasoning, bare = split_reasoning(message)
        for said in (reasoning, text_of([bare]).strip()):
            if (at := text.find(said, at)) < 0:
                return False
            at += len(said)
    return True


def common_start(text: str, other: str) -> str:
    """Their common start, without a part of a tag."""
    common = text[: common_prefix_length(text, other)]
    return common if common == text else re.sub(r"<[^<>\s]*\Z", "", common)
