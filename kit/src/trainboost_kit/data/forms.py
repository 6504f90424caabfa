"""Converts mixed rows to the one form that a trainer takes: the same fields, and all text or all messages."""

import re
from collections.abc import Collection
from itertools import takewhile

from trainboost_kit.data.fields import BlankCell, Example

_ROLES = {"prompt": "user", **dict.fromkeys(("completion", "chosen", "rejected"), "assistant")}
_DEFAULTS: Example = {"margin": 0.0, "text_pair": ""}


def to_common_form(example: Example, fields: Collection[str]) -> list[Example]:
    """The example in a form that can hold every row. `fields` is the union of all the rows' fields."""
    example = {name: value for name, value in _DEFAULTS.items() if name in fields} | example
    if "prompt" in fields and "chosen" in example and "prompt" not in example:
        example |= _with_prompt(example["chosen"], example["rejected"])
    if "tools" in fields:
        example = as_conversation(example)
    if "messages" in fields and isinstance(example.get("completion"), list):
        example["messages"] = example.pop("prompt") + example.pop("completion")
    if "label" in fields and "chosen" in example:
        answers = {True: example.pop("chosen"), False: example.pop("rejected")}
        return [example | {"completion": answer, "label": label} for label, answer in answers.items()]
    return [example]


def as_conversation(example: Example) -> Example:
    """A lone text is the answer to an empty question, as a picture's caption is."""
    if not isinstance(example.get("prompt", example.get("text")), str):
        return example
    texts = dict(example)
    if "text" in texts:
        texts = {"prompt": "", "completion": texts.pop("text"), **texts}
    turns = {
        name: [{"role": _ROLES[name], "content": each}] if name in _ROLES else each for name, each in texts.items()
    }
    return turns | {"tools": None, "chat_template_kwargs": {}}


def _with_prompt(chosen: str, rejected: str) -> Example:
    """Split off, as the prompt, the whole words that both answers begin with."""
    words = zip(*(re.findall(r"\s*\S+", each)[:-1] for each in (chosen, rejected)), strict=False)
    if not (prompt := "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], words))):
        raise BlankCell("prompt")
    return {"prompt": prompt, "chosen": chosen.removeprefix(prompt), "rejected": rejected.removeprefix(prompt)}
