"""Which columns each training method reads, and which command to suggest for another method's data."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from trainboost_kit.data.classes import find_classes
from trainboost_kit.data.fields import MissingColumn, RowError, canonical
from trainboost_kit.data.preferences import find_pairs, find_verdicts
from trainboost_kit.data.prompts import find_prompts
from trainboost_kit.data.shapes import Columns, Shape, find_answers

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
"""The flag for each field of `Columns`."""


class TaskColumns(NamedTuple):
    find: Callable[[Collection[str], Columns], Shape | None]
    needs: str
    """For the message when `find` finds nothing."""
    fields: tuple[str, ...]
    """The fields of `Columns` that it takes."""


_PROMPT = ("prompt", "messages")
_PAIR = "a chosen and a rejected answer", (*_PROMPT, "chosen", "rejected")
TASKS: dict[Task, TaskColumns] = {
    "answers": TaskColumns(find_answers, "a prompt and an answer, messages, or text", (*_PROMPT, "completion", "text")),
    "pairs": TaskColumns(find_pairs, *_PAIR),
    "pairs and margins": TaskColumns(partial(find_pairs, with_margin=True), *_PAIR),
    "verdicts": TaskColumns(find_verdicts, "a prompt, an answer and a label", (*_PAIR[1], "completion", "label")),
    "prompts": TaskColumns(find_prompts, "a prompt", _PROMPT),
    "prompts and columns": TaskColumns(partial(find_prompts, passes_all=True), "a prompt", _PROMPT),
    "classes": TaskColumns(find_classes, "a text and a label", ("text", "label", "text_pair")),
    "classes of one text": TaskColumns(
        partial(find_classes, with_pairs=False), "a text and a label", ("text", "label")
    ),
}
# In the order in which they are tried.
_COMMANDS: dict[Task, str] = {
    "pairs": "dpo",
    "classes": "classify",
    "verdicts": "kto",
    "answers": "sft",
    "prompts": "grpo",
}


def find_shape(task: Task, names: Sequence[str], columns: Columns, as_chat: bool = True) -> Shape:
    """The shape of rows with these column `names`. Each column that it reads must be there exactly once."""
    (find, needs, fields), known = TASKS[task], Counter(map(canonical, names))
    has_columns = f"has the columns {', '.join(repr(str(name)[:40]) for name in names[:20])}"
    if not (shape := find(known, columns)):
        flags = ", ".join(f"--{COLUMN_FLAGS[field]}" for field in fields).replace("dataset_text_field", "text_column")
        raise RowError(
            f"{has_columns}, which make no known shape: this method needs {needs}. "
            f"Name the columns with {flags}.{_hint(names)}"
        )
    for name in (*shape.needed, *map(canonical, filter(None, (*columns.prompt, columns.messages, columns.text_pair)))):
        if name not in known:
            raise MissingColumn(f"{has_columns}, and no '{name}'. Check the name.")
    for name, count in known.items():
        if count > 1 and (shape.uses(name) or shape.passes_on(name)):
            raise RowError(f"has two columns named '{name}'. Rename one.")
    return replace(shape, as_chat=as_chat, spellings=tuple(names))


def is_header(task: Task, names: Sequence[str], columns: Columns) -> bool:
    known = {canonical(name) for name in names}
    try:
        shape = TASKS[task].find(known, columns)
    except RowError:  # it can be read in several ways
        return True
    return shape is not None and known.issuperset(shape.needed)


def _hint(names: Sequence[str]) -> str:
    commands = (command for task, command in _COMMANDS.items() if is_header(task, names, Columns()))
    return next((f" As they are, `trainboost {command}` trains on them." for command in commands), "")
