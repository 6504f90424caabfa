"""Reads --vary: the flags that a sweep changes, and their values. It imports nothing heavy."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.job.key_names import ALIASES
from trainboost_kit.host.commands import split_flags

_NUMBER = r"-?\d*\.?\d+(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(:log)?")
_VALUE = re.compile(r"(?:\{[^}]*\}+|\[[^]]*\]|[^,])+")  # a comma in braces or brackets belongs to its value
# These say where trials go, or how they are judged.
_FIXED = (
    *("method", "config", "output_dir", "overwrite", "resume_from_checkpoint", "push_to_hub", "hub_*", "report_to"),
    *("metric", "eval_data", "eval_fraction", "split_seed", "dataset_test_split", "test_split_size", "nproc"),
    *("vary", "trials", "time_limit", "prune"),
)


@dataclass
class Varied:
    name: str
    values: list[Any]
    """The list, or a range's ends: as typed, until the job's parser has given them their types."""
    scale: str | None = None
    """For a range: "linear", "log", "integer" or "integer log"."""

    @property
    def key(self) -> str:
        """The job's name for it."""
        return ALIASES.get(self.name, self.name)

    def flag(self, value: str) -> list[str]:
        is_whole = value.startswith("{") or os.path.exists(value)  # noqa: PTH110 - Path raises for a long text
        words = [value] if is_whole else re.findall(r"[^\s,]+", value[1:-1] if value[0] == "[" else value)
        return [f"--{self.key}={words[0]}"] if len(words) == 1 else [f"--{self.key}", *words]


def read_space(texts: Iterable[str]) -> list[Varied]:
    space = [_read(text) for text in texts]
    if not space:
        raise ConfigurationError("Nothing is varied. Add --vary, as in --vary learning_rate=1e-4,3e-4,1e-3.")
    for at, each in enumerate(space):
        if matches(each.key, _FIXED):
            raise ConfigurationError(f"{each.name} must be the same for every trial. Drop it from --vary.")
        if each.key in (other.key for other in space[:at]):
            raise ConfigurationError(f"{each.name} is varied twice. Name it once, with all of its values.")
    return space


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(key, each) for each in patterns)


def with_values(argv: Sequence[str], space: Sequence[Varied], values: Sequence[str]) -> list[str]:
    """The flags of one trial. A varied flag replaces any that was given for it."""
    varied, words = {each.key for each in space}, []
    for flag, *given in split_flags(argv):
        if Varied(_name_of(flag), []).key not in varied:
            words += [f"{flag}={given[0]}"] if len(given) == 1 and given[0].startswith("-") else [flag, *given]
    return words + [word for each, value in zip(space, values, strict=True) for word in each.flag(value)]


def _name_of(flag: str) -> str:
    return flag.strip().lstrip("-").replace("-", "_")


def _read(text: str) -> Varied:
    flag, _, given = text.partition("=")
    name, values = _name_of(flag), [each.strip() for each in _VALUE.findall(given) if each.strip()]
    if found := _RANGE.fullmatch(given):
        low, high, is_log = found.groups()
        if float(low) >= float(high) or (is_log and float(low) <= 0):
            raise ConfigurationError(f"In --vary {text}, put the lower end first. For :log, it must be above 0.")
        is_integer = all(each.lstrip("-").isdigit() for each in (low, high))
        return Varied(name, [low, high], " ".join(["integer"] * is_integer + ["log"] * bool(is_log)) or "linear")
    if not (name and values) or re.match(rf"{_NUMBER}(\.\.|:)", given):
        raise ConfigurationError(f"Can't read --vary {text}. Write NAME=A,B,C, NAME=LOW..HIGH or NAME=LOW..HIGH:log.")
    if len(values) == 1 and values[0].startswith("["):
        raise ConfigurationError(f"In --vary {text}, the brackets make one value. To try each, drop them.")
    return Varied(name, values)
