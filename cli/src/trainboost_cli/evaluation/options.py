"""Reads the options of a multiple-choice row, and finds the right one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from trainboost import ConfigurationError
from trainboost_kit.data.fields import RowError, as_text, canonical, is_blank, parse_json

_LISTS = ("choices", "options", "endings", "candidates")
_STEMS = ("option", "option_", "choice", "choice_", "answer_", "ending", "sol", "")
_ANSWERS = ("answer", "answerkey", "answer_key", "label", "gold", "correct", "correct_answer", "target", "completion")
_CURE = "Fix it, or if those are no options, choose another --metric."
_FORMATS = {"text": "an option's text", "letter": "a letter", "index": "a number from 0", "position": "a number from 1"}


def find_option_columns(names: Iterable[str]) -> list[str]:
    """One column that holds a list, or a column for each option: A, B, ..., or option_a, ..., or choice1, ..."""
    known = set(map(canonical, names))
    series = (
        list(takewhile(known.__contains__, (f"{stem}{mark}" for mark in marks)))
        for stem in _STEMS
        for marks in (ascii_lowercase, range(26), range(1, 27))
    )
    return [name for name in _LISTS if name in known][:1] or next((each for each in series if len(each) > 1), [])


class Options:
    """A file writes all of its answers in one way. `read` each row, and then `settle` which way that is."""

    def __init__(self, columns: Sequence[str], answer_column: str | None, answer_format: str | None) -> None:
        self._columns, self._answer_columns = columns, [answer_column] if answer_column else _ANSWERS
        self._formats = [answer_format] if answer_format else list(_FORMATS)
        self._ambiguous: dict[str, str] = {}
        """For each format, the first answer that it reads as another option than `text` does."""

    def read(self, row: Mapping[str, Any], place: str) -> tuple[list[str], dict[str, int]]:
        """The options, and the right one's index under each format that fits all rows so far."""
        row = {canonical(name): value for name, value in row.items()}
        name = next((each for each in map(canonical, self._answer_columns) if not is_blank(row.get(each))), None)
        if name is None:
            raise RowError("has options, but no answer. Name the columns with --prompt_column and --completion_column.")
        (options, labels), value = self._options(row), row[name]
        answer = as_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        spellings = {
            "text": options,
            "letter": labels or ascii_lowercase[: len(options)],
            "index": map(str, range(len(options))),
            "position": map(str, range(1, len(options) + 1)),
        }
        found = {
            kind: at
            for kind in self._formats
            for at, each in enumerate(spellings[kind])
            if each.strip() == (answer.strip("().").lower() if kind == "letter" else answer)
        }
        if not found:
            expected = " or ".join(_FORMATS[kind] for kind in self._formats)
            raise RowError(f"has {answer[:40]!r} in '{name}', which names none of its options as {expected}. {_CURE}")
        self._formats = list(found)
        for kind, at in found.items():
            if "text" in found and options[at] != options[found["text"]]:
                self._ambiguous.setdefault(kind, f"In {place}, the answer {answer[:40]!r}")
        return options, found

    def settle(self) -> tuple[str, str]:
        """The format, and a note. Numbers count from 0, as in the usual data sets, unless one rules that out."""
        chosen, *others = self._formats
        if chosen == "text" and (rival := next((each for each in others if each in self._ambiguous), None)):
            raise ConfigurationError(
                f"{self._ambiguous[rival]} may be {_FORMATS[chosen]} or {_FORMATS[rival]}. "
                f"Add --answer_format {' or '.join(self._formats)}."
            )
        cure = " If they count from 1, add --answer_format position." if self._formats == ["index", "position"] else ""
        return chosen, f"The options are in {', '.join(self._columns)}, and each answer is {_FORMATS[chosen]}.{cure}"

    def _options(self, row: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The options, and their own letters if they have any, as ARC's do."""
        values, labels = [row.get(canonical(name)) for name in self._columns], list[Any]()
        if len(values) == 1:
            values = parse_json(values[0], self._columns[0])
        if isinstance(values, dict):
            labels, values = (values.get("label"), values["text"]) if "text" in values else (values, [*values.values()])
        while isinstance(values, list) and values and is_blank(values[-1]):  # a row may have fewer than the others
            values = values[:-1]
        if not isinstance(values, list) or len(values) < 2 or any(map(is_blank, values)):
            raise RowError(f"needs two or more options in {', '.join(self._columns)}, with none blank. {_CURE}")
        return [*map(as_text, values)], [str(each).lower() for each in labels or ()][: len(values)]
