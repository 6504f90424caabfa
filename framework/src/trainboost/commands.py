"""For those who write a `trainboost` command. It imports nothing heavy, so mistakes in flags fail at once."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from trainboost.errors import ConfigurationError, TrainboostError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **kwargs: Any) -> None:
        super().__init__(f"trainboost {command}", description=description, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


def add_data_flags(parser: Parser) -> None:
    """Those that `Reader.from_flags` takes."""
    add = parser.add_argument_group("reading the data").add_argument
    add("--prompt_column", nargs="+", metavar="NAME", help="the questions; several columns are joined")
    add("--completion_column", metavar="NAME", help="their answers")
    add("--messages_column", metavar="NAME", help="whole conversations")
    add("--dataset_text_field", "--text_column", metavar="NAME", help="plain text, all of which is trained")
    add("--dataset_config", "--sheet", metavar="NAME", help="a workbook's sheet, or a hub data set's subset")
    add("--data_encoding", metavar="NAME", help="such as cp1252 (default: detected)")


def check_model_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        raise ConfigurationError(f"{name} is a file. Give --model the folder that holds config.json.")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigurationError(f"The model folder {name} doesn't exist. Check the path.")


def adapter_base(name: str) -> str | None:
    """The base model of the adapter in this folder, if it holds one."""
    config = Path(name) / "adapter_config.json"
    return str(json.loads(config.read_text()).get("base_model_name_or_path")) if config.exists() else None


@contextmanager
def explaining_load(name: str, flag: str = "--model") -> Iterator[None]:
    try:
        yield
    except TrainboostError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"Can't load the model {name}: {str(error).strip().splitlines()[0]}\n"
            f"{flag} takes a hub name, or a folder with config.json, safetensors weights and a tokenizer."
        ) from error
