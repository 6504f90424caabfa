"""Helpers for writing a `trainboost` command. It imports nothing heavy, so mistakes in flags fail at once."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_tb
from typing import Any, NoReturn

from trainboost.errors import ConfigurationError, TrainboostError
from trainboost_kit.models.files import check_files, find_file, is_gguf

_INPUTS = ("--data", "--eval_data", "--config", "--prompts")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **kwargs: Any) -> None:
        super().__init__(f"trainboost {command}", description=description, allow_abbrev=False, **kwargs)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        check_repeats(self, args or ())
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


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
    """argparse keeps only a flag's last value. That may override a setting, but not drop an input or part of a list.

    Gives the names of the settings that `argv` has.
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
            is_data = not {"--data", "--eval_data"}.isdisjoint(action.option_strings)
            cure = "Put the files in one folder, and name that." if is_data else "Keep one."
            raise ConfigurationError(f"{flag} is given twice, and {' '.join(earlier)} would not be read. {cure}")
        if os.environ.get("RANK", "0") == "0":
            print(f"{flag} is given twice. The last one counts.", file=sys.stderr)
    return set(given)


def add_data_flags(parser: Parser) -> Any:
    """Add the flags that `Reader.from_flags` reads, and give their group."""
    group = parser.add_argument_group("reading the data")
    add = group.add_argument
    add("--prompt_column", nargs="+", metavar="NAME", help="the questions; several columns are joined")
    add("--completion_column", metavar="NAME", help="their answers")
    add("--messages_column", metavar="NAME", help="whole conversations")
    add("--dataset_text_field", "--text_column", metavar="NAME", help="plain text to train on, or to classify")
    add("--dataset_config", "--sheet", metavar="NAME", help="a workbook's sheet, or a hub data set's subset")
    add("--data_encoding", metavar="NAME", help="such as cp1252 (default: detected)")
    return group


def check_model_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return
        if path.suffix.lower() == ".gguf":
            raise ConfigurationError(f"{name} is not a GGUF file: it doesn't begin as one. Download it again.")
        raise ConfigurationError(f"{name} is a file, but not GGUF. Give --model the folder that holds config.json.")
    if is_gguf(name):
        if name.startswith((".", "/", "~")) or name.count("/") < 2:
            raise ConfigurationError(f"{name} doesn't exist. Check the path, or write OWNER/REPO/FILE for the hub's.")
        return
    if (found := sorted(path.glob("*.gguf"))) and not any(path.glob("*config.json")):
        raise ConfigurationError(f"{name} holds GGUF files. Give --model one of them, such as {found[0]}.")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigurationError(f"The model folder {name} doesn't exist. Check the path.")


def adapter_base(name: str) -> str | None:
    """The base model of the adapter in this folder, if it holds one."""
    config = Path(name) / "adapter_config.json"
    with explaining_load(name):
        return str(json.loads(config.read_text()).get("base_model_name_or_path")) if config.exists() else None


@contextmanager
def explaining_load(name: str, flag: str = "--model", base: str | None = None) -> Iterator[None]:
    """Turn a failure to load `name`, or the `base` of that adapter, into one message."""
    try:
        yield
    except TrainboostError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if is_from_hub_kernel(error):
            raise ConfigurationError(
                f"Can't get a kernel from the Hub: {cause}\n"
                "Go online once, or drop what asks for it: use_kernels, or a Hub kernel as --attn_implementation."
            ) from error
        if advice := gated_advice(error):
            raise ConfigurationError(f"Can't load the model {name}: {advice}") from error
        for folder in filter(None, map(_local_folder, (name, base or name))):
            check_files(folder)
        if not isinstance(error, OSError | ValueError):
            raise
        name = f"{name}, or its base {base}" if base and base != name else name
        hint = f"\n{flag} takes a hub name, or a folder with config.json, safetensors weights and a tokenizer."
        raise ConfigurationError(
            f"Can't load the model {name}: {cause}{hint if _lacks_files(Path(name), error) else ''}"
        ) from error


def gated_advice(error: BaseException | None) -> str | None:
    """What to do, if behind this error is a repository on the Hub that must grant access first."""
    from huggingface_hub.errors import GatedRepoError

    while error is not None and not isinstance(error, GatedRepoError):
        error = error.__cause__
    if error is None:
        return None
    page = re.sub(r"/(resolve|tree|revision)/.*|/api(/models)?(?=/)|\?.*", "", str(error.response.url))
    return f"its repository is gated. Ask for access at {page} and then log in, with `hf auth login` or HF_TOKEN."


def is_from_hub_kernel(error: BaseException) -> bool:
    """Whether it, or an error behind it, arose in the `kernels` package."""
    if any(frame.f_globals.get("__name__", "").startswith("kernels.") for frame, _ in walk_tb(error.__traceback__)):
        return True
    return error.__cause__ is not None and is_from_hub_kernel(error.__cause__)


def _local_folder(name: str) -> Path | None:
    """For a hub name, its folder in the cache."""
    if Path(name).is_dir():
        return Path(name)
    for filename in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            if path := find_file(name, filename, local_files_only=True):
                return Path(path).parent
    return None


def _lacks_files(folder: Path, error: Exception) -> bool:
    if not folder.is_dir():
        return isinstance(error, OSError)
    return not all(any(folder.glob(pattern)) for pattern in ("config.json", "*.safetensors", "tokenizer*"))
