"""What each way of training reads from a row, and which command to name when the rows are another's."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Literal, NamedTuple

from trainboost_kit.data import shapes
from trainboost_kit.data.classes import find_classes
from trainboost_kit.data.fields import RowError, canonical
from trainboost_kit.data.preferences import find_pairs, find_verdicts
from trainboost_kit.data.prompts import find_prompts
from trainboost_kit.data.shapes import Columns, Shape

Task = Literal[
    "answers",
    "pairs",
    "pairs and margins",
    "verdicts",
    "prompts",
    "prompts and columns",
    "classes",
    "classes of one text",
]

COLUMN_FLAGS = {
    "prompt": "prompt_column",
    "completion": "completion_column",
    "messages": "messages_column",
    "text": "dataset_text_field",
    "chosen": "chosen_column",
    "rejected": "rejected_column",
    "label": "label_column",
    "text_pair": "text_pair_column",
}
"""For each field of `Columns`."""


class _Reading(NamedTuple):
    find: Callable[[Collection[str], Columns], Shape | None]
    needs: str
    fields: tuple[str, ...]
    """Those of `Columns` that it takes."""


_PROMPT = ("prompt", "messages")
_PAIR = "a chosen and a rejected answer", (*_PROMPT, "chosen", "rejected")
_READINGS: dict[Task, _Reading] = {
    "pairs": _Reading(find_pairs, *_PAIR),
    "pairs and margins": _Reading(partial(find_pairs, with_margin=True), *_PAIR),
    "verdicts": _Reading(find_verdicts, "a prompt, an answer and a label", (*_PAIR[1], "completion", "label")),
    "prompts": _Reading(find_prompts, "a prompt", _PROMPT),
    "prompts and columns": _Reading(partial(find_prompts, passes_all=True), "a prompt", _PROMPT),
    "classes": _Reading(find_classes, "a text and a label", ("text", "label", "text_pair")),
    "classes of one text": _Reading(partial(find_classes, with_pairs=False), "a text and a label", ("text", "label")),
}
# In the order in which they are tried.
_COMMANDS: dict[Task, str] = {
    "pairs": "dpo",
    "classes": "classify",
    "verdicts": "kto",
    "answers": "sft",
    "prompts": "grpo",
}


def column_fields(task: Task) -> tuple[str, ...]:
    return _READINGS[task].fields if task in _READINGS else (*_PROMPT, "completion", "text")


def find_shape(task: Task, names: Sequence[str], columns: Columns, as_chat: bool = True) -> Shape:
    if task not in _READINGS:
        return shapes.find_shape(names, columns, as_chat)
    reading = _READINGS[task]
    if shape := reading.find({canonical(name) for name in names}, columns):
        return shapes.checked(shape, names, columns, as_chat)
    flags = ", ".join(f"--{COLUMN_FLAGS[field]}" for field in reading.fields if field not in ("messages", "text_pair"))
    flags = flags.replace("dataset_text_field", "text_column")
    raise RowError(
        f"{shapes.listed(names)}, but this method needs {reading.needs}. Name the columns with {flags}.{_hint(names)}"
    )


def is_header(task: Task, names: Sequence[str], columns: Columns) -> bool:
    if task not in _READINGS:
        return shapes.is_header(names, columns)
    known = {canonical(name) for name in names}
    try:
        shape = _READINGS[task].find(known, columns)
    except RowError:  # it can be read in several ways
        return True
    return shape is not None and known.issuperset(shape.needed)


def _hint(names: Sequence[str]) -> str:
    commands = (command for task, command in _COMMANDS.items() if is_header(task, names, Columns()))
    return next((f" As they are, `trainboost {command}` trains on them." for command in commands), "")
