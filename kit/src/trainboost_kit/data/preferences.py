"""Preference data: pairs of a chosen and a rejected answer, or single answers labelled good or bad ("verdicts")."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from trainboost_kit.data.fields import BlankCell, Example, RowError, UselessRow, as_text, canonical, is_blank
from trainboost_kit.data.shapes import ANSWERS, CHOSEN, CONVERSATIONS, REJECTED, Columns
from trainboost_kit.data.turns import (
    PromptShape,
    Turns,
    as_messages,
    find_column,
    find_prompt,
    read_turns,
    split_last_answer,
)

_TRL_PAIR = ("prompt", "chosen", "rejected")
_VERDICT_COLUMNS = ("label", "kto_tag", "labels", "desirable", "feedback", "verdict")
_GOOD = ("true", "1", "+1", "1.0", "good", "yes", "desirable", "positive", "chosen", "up", "thumbs up")
_BAD = ("false", "0", "-1", "0.0", "-1.0", "bad", "no", "undesirable", "negative", "rejected", "down", "thumbs down")
_VERDICTS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)


@dataclass(frozen=True)
class Pairs(PromptShape):
    """`needed` has the chosen and the rejected answer."""

    def read(self, row: Mapping[str, Any]) -> Example:
        chosen, rejected = (read_turns(row, name) for name in self.needed)
        if self.needed[0] in CONVERSATIONS and isinstance(chosen, list) and not _is_whole(rejected):
            # As in ms-swift, it stands in for the conversation's last answer.
            rejected = chosen[:-1] + as_messages(rejected, "assistant")
        if chosen == rejected:
            raise UselessRow("has the same answer as chosen and as rejected, which teaches nothing")
        if isinstance(chosen, list) and isinstance(rejected, list) and _is_whole(chosen) and _is_whole(rejected):
            # Any column for the prompt only repeats their start.
            shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))])
            if not shared:
                raise BlankCell("prompt that both conversations begin with")
            example = self.example(row, chosen[:shared], chosen=chosen[shared:], rejected=rejected[shared:])
        elif _is_whole(chosen) or _is_whole(rejected):
            raise RowError("has a whole conversation for one answer, but not for the other. Make them alike.")
        elif self.prompt:
            example = self.example(row, self.read_prompt(row), chosen=chosen, rejected=rejected)
        elif isinstance(chosen, str) and isinstance(rejected, str):  # TRL takes their common start for the prompt
            example = {"chosen": chosen, "rejected": rejected}
        else:
            raise RowError("has two answers, and no prompt. Name its column with --prompt_column.")
        return example | ({"margin": _margin(row.get("margin"))} if "margin" in self.optional else {})


@dataclass(frozen=True)
class Verdicts(PromptShape):
    """`needed` has the label, and the answer unless it ends the prompt's conversation."""

    def read(self, row: Mapping[str, Any]) -> Example:
        label, *answer = self.needed
        verdict = _VERDICTS.get(as_text(row[label]).strip().casefold().replace("_", " "))
        if verdict is None:
            raise RowError(
                f"has {as_text(row[label])[:40]!r} in '{label}', which means neither good nor bad. "
                "Write true, 1 or good, or else false, 0 or bad."
            )
        prompt = self.read_prompt(row)
        if answer:
            completion = read_turns(row, answer[0])
        elif isinstance(prompt, str):
            raise RowError(f"has text in '{self.prompt[0]}', and no answer. Name its column with --completion_column.")
        else:
            completion = prompt
        if isinstance(completion, list) and _is_whole(completion):
            prompt, completion = split_last_answer(completion)
        return self.example(row, prompt, completion=completion) | {"label": verdict}


def find_pairs(known: Collection[str], columns: Columns, with_margin: bool = False) -> Pairs | None:
    chosen, rejected = find_column(known, columns.chosen, CHOSEN), find_column(known, columns.rejected, REJECTED)
    chosen = chosen or find_column(known, columns.messages, CONVERSATIONS)
    if not (chosen and rejected):
        return None
    prompt = find_prompt(known, columns)
    is_verbatim = not prompt or (columns == Columns() and (*prompt, chosen, rejected) == _TRL_PAIR)
    margin = ("margin",) if with_margin and "margin" in known else ()
    kind = "pairs" if is_verbatim else "question and two answers"
    return Pairs(kind, (chosen, rejected), margin, prompt=prompt, is_verbatim=is_verbatim)


def find_verdicts(known: Collection[str], columns: Columns) -> PromptShape | None:
    """Pairs are accepted too: TRL makes a good and a bad row of each."""
    if not (columns.label or columns.completion) and (pairs := find_pairs(known, columns)):
        return pairs
    label, prompt = find_column(known, columns.label, _VERDICT_COLUMNS), find_prompt(known, columns)
    answers = ["completion"] if "completion" in known else [name for name in ANSWERS if name in known]
    if not (label and prompt):
        return None
    if len(answers) > 1 and not columns.completion:
        raise RowError(f"has '{answers[0]}' and '{answers[1]}'. Name the answer's with --completion_column.")
    answer = [canonical(columns.completion)] if columns.completion else answers
    is_verbatim = not (columns.prompt or columns.completion) and (*prompt, *answer) == ("prompt", "completion")
    kind = "labelled answers" if is_verbatim or not answer else "question, answer and label"
    return Verdicts(kind, (label, *answer), prompt=prompt, is_verbatim=is_verbatim)


def _is_whole(turns: Turns) -> bool:
    return isinstance(turns, list) and turns[0]["role"] in ("system", "user")


def _margin(value: Any) -> float:
    try:
        margin = 0.0 if is_blank(value) else float(value)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"has {as_text(value)[:40]!r} in 'margin'. Write a number such as 0.5.")
    return margin
