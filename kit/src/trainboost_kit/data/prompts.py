"""Prompts alone, for the methods in which the model writes the answers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trainboost_kit.data.fields import Example, canonical
from trainboost_kit.data.shapes import CONVERSATIONS, Columns
from trainboost_kit.data.turns import PromptShape, find_prompt, split_last_answer

OTHER_COLUMNS = "columns"
"""The key under which an example holds its row's other columns. They may have any type, and differ by row."""

_RESERVED = ("prompt", "completion", "completion_ids", "")  # TRL passes none of these on


@dataclass(frozen=True)
class Prompts(PromptShape):
    passes_all: bool = False
    """Whether every other column is kept, or only those of `optional`."""

    def passes_on(self, name: str) -> bool:
        return canonical(name) in self.optional or (self.passes_all and canonical(name) not in _RESERVED)

    def uses(self, name: str) -> bool:
        return canonical(name) in (*self.prompt, *self.optional, "system", "history", "chat_template_kwargs")

    def read(self, row: Mapping[str, Any]) -> Example:
        prompt = self.read_prompt(row)
        if self.prompt[0] in CONVERSATIONS and isinstance(prompt, list):
            prompt, _ = split_last_answer(prompt)
        # A value is kept under its column's canonical name, and under the file's spelling of it.
        others = {name: row.get(canonical(name)) for name in (*row, *self.spellings) if self.passes_on(name)}
        context = {name: value for name, value in row.items() if name in ("system", "history")}
        return self.example(context, prompt) | {OTHER_COLUMNS: others}


def find_prompts(known: Collection[str], columns: Columns, passes_all: bool = False) -> Prompts | None:
    if not (prompt := find_prompt(known, columns, also=("text",))):
        return None
    is_verbatim = prompt == ("prompt",) and not columns.prompt
    kind, routing = "prompts" if is_verbatim else "questions", () if passes_all else ("teacher_id",)
    return Prompts(kind, prompt[:1], routing, prompt=prompt, is_verbatim=is_verbatim, passes_all=passes_all)
