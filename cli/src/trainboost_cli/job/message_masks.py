"""Masks the messages with weight 0 in a tokenised row's labels. TRL's trainer doesn't support message weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import TemplateError
from trl.data_utils import common_prefix_length

from trainboost_cli.job.rendering import Template, turns_of
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import REASONING_KEYS, WEIGHT_KEY, Message


def mask_context_messages(row: Example, processor: Any, template: str | None) -> Example:
    messages, ids, labels = turns_of(row), row["input_ids"], list(row["labels"])
    render = partial(Template(processor, template).render, example=row, tokenize=True)
    for at, message in enumerate(messages):
        if WEIGHT_KEY not in message:
            continue
        start, end = message_span(render, tokenizer_of(processor), messages, ids, at)
        labels[start:end] = [IGNORE_INDEX] * (end - start)
    return {"labels": labels}


def message_span(
    render: Callable[[list[Message]], list[int]], tokenizer: Any, messages: list[Message], ids: list[int], at: int
) -> tuple[int, int]:
    """A message's tokens are those that change with its content, and the token that ends its turn."""
    plain = {key: value for key, value in messages[at].items() if key not in ("tool_calls", *REASONING_KEYS)}
    # Two replacement texts, in case the message itself begins or ends with one of them.
    starts = [[*messages[:at], {**plain, "content": text}] for text in "7~"]
    try:
        spans = [_difference(ids, render([*start, *messages[at + 1 :]])) for start in starts]
    except TemplateError:  # some want a call before each result, so the conversation is cut after this message
        end = common_prefix_length(ids, render(messages[: at + 1]))
        spans = [(common_prefix_length(ids, render(start)), end - 1) for start in starts]
    return min(start for start, _ in spans), _end_of_turn(tokenizer, ids, max(end for _, end in spans))


def _difference(ids: list[int], others: list[int]) -> tuple[int, int]:
    start = common_prefix_length(ids, others)
    return start, len(ids) - common_prefix_length(ids[start:][::-1], others[start:][::-1])


def _end_of_turn(tokenizer: Any, ids: list[int], at: int) -> int:
    """The index after one special token, and any white space around it."""

    def past_space(at: int) -> int:
        while at < len(ids) and not tokenizer.decode(ids[at : at + 1]).strip():
            at += 1
        return at

    after = past_space(at)
    return past_space(after + 1) if after < len(ids) and ids[after] in tokenizer.added_tokens_decoder else at
