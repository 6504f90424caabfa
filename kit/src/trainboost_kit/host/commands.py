"""Helpers for writing a `trainboost` command. It imports nothing heavy, so mistakes in flags fail at once."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from trainboost.errors import ConfigurationError
from trainboost_kit.host.progress import phase

_INPUTS = ("--data", "--eval_data", "--config", "--prompts")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **kwargs: Any) -> None:
        super().__init__(f"trainboost {command}", description=description, allow_abbrev=False, **kwargs)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        check_repeats(self, args or ())
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


@contextmanager
def importing() -> Iterator[None]:
    """Put a command's import of torch and the training libraries in this block, once its flags are found good.

    Their many objects last as long as the process, and the collector would go through them again and again:
    during the imports, in training, and at exit. The caller's frame may be kept with them, so its variables must not
    be ones that have to be freed when it returns.
    """
    if "torch" in sys.modules:  # a script called the command, and its objects aren't ours to keep
        yield
        return
    gc.disable()
    try:
        with phase("Importing torch and transformers"):
            yield
    finally:
        gc.freeze()
        gc.enable()


def split_flags(argv: Sequence[str]) -> list[list[str]]:
    """Each flag, followed by its values."""
    groups: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


def check_repeats(parser: argparse.ArgumentParser, argv: Sequence[str]) -> set[str]:
    """Refuse a repeated flag if argparse, which keeps only the last value, would drop an input or part of a list.

    Returns the names of the settings that `argv` has.
    """
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    given: dict[str, list[str]] = {}
    for flag, *values in split_flags(argv):
        if (action := actions.get(flag)) is None or "Append" in type(action).__name__:
            continue
        earlier, given[action.dest] = given.get(action.dest, values), values
        if earlier == values:
            continue
        if action.nargs in ("+", "*") or "".join(values).startswith("{"):
            raise ConfigurationError(f"{flag} is given twice. Give it once, with all of its values.")
        if any(each in _INPUTS or each.endswith("_column") for each in action.option_strings):
            raise ConfigurationError(f"{flag} is given twice, and {' '.join(earlier)} would not be read. Keep one.")
        if os.environ.get("RANK", "0") == "0":
            print(f"{flag} is given twice. The last one counts.", file=sys.stderr)
    return set(given)


def add_data_flags(parser: Parser) -> Any:
    """Add the flags that `Reader.from_flags` reads, and return their group."""
    group = parser.add_argument_group("reading the data")
    add = group.add_argument
    add("--prompt_column", nargs="+", metavar="NAME", help="the questions; several columns are joined")
    add("--completion_column", metavar="NAME", help="their answers")
    add("--messages_column", metavar="NAME", help="whole conversations")
    add("--dataset_text_field", "--text_column", metavar="NAME", help="plain text to train on, or to classify")
    add("--dataset_config", "--sheet", metavar="NAME", help="a workbook's sheet, or a hub data set's subset")
    add("--data_encoding", metavar="NAME", help="such as cp1252 (default: detected)")
    return group
