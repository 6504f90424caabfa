"""Picks the command, and turns failures into one message. It imports nothing heavy, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points, version
from pkgutil import resolve_name

from trainboost_cli.terminal import printable

COMMAND_GROUP = "trainboost.commands"
DEBUG_VARIABLE = "TRAINBOOST_DEBUG"

_COMMANDS = {
    "plan": "say whether a job fits in memory, and choose the fastest way that does",
    "train": "fine-tune a model; takes the flags of `trl sft`",
    "verify": "check on your model and data that every gradient equals stock's",
    "bench": "race stock TRL and trainboost on your model and data",
    "generate": "answer a prompt with a model or adapter",
    "plugins": "list the installed plugins, their options and back ends",
}
_LESS_MEMORY = {
    "verify": "Lower --per_device_train_batch_size or --max_length.",
    "generate": "Lower --batch_size, or leave the weights on disk with --memory_budget.",
    "quantize": "Lower --samples or --max_length.",
}
# Commands that arrive through entry points. This table only describes them, and names their package.
_PLUGIN_COMMANDS = {
    "quantize": ("make a GPTQ checkpoint from a dense model", "trainboost-peft"),
    "merge": ("fold an adapter into dense weights", "trainboost-peft"),
    "shard": ("copy a checkpoint into one file for each layer", "trainboost-streaming"),
}


class Interrupted(KeyboardInterrupt):
    """A signal ended the command, which has this to say."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
    is_from_torch = isinstance(error, RuntimeError | OSError) and any(each in str(error).lower() for each in words)
    return is_from_torch or isinstance(error, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's code page may lack what the data holds
        sys.stdout.reconfigure(errors="backslashreplace")
    targets = {entry.name: entry.value for entry in entry_points(group=COMMAND_GROUP)}
    targets |= {name: f"trainboost_cli.{name}:run" for name in _COMMANDS}
    parser = argparse.ArgumentParser(
        prog="trainboost",
        description="Faster, smaller Hugging Face fine-tuning that learns what stock training learns.",
        epilog="Run `trainboost COMMAND --help` for a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"trainboost-cli {version('trainboost-cli')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    summaries = _COMMANDS | {name: summary for name, (summary, _) in _PLUGIN_COMMANDS.items()}
    for name in (*summaries, *sorted(targets.keys() - summaries.keys())):
        commands.add_parser(name, help=summaries.get(name, "from a plugin"))
    command = parser.parse_args(argv[:1]).command
    if command is None:
        parser.print_help()
        return 2
    if command not in targets:
        parser.exit(
            2, f"trainboost {command}: error: it needs the package {_PLUGIN_COMMANDS[command][1]}. Install it.\n"
        )
    return guarded(command, targets[command], argv[1:])


def _complain(message: str) -> None:
    print(message, file=sys.stderr)


def guarded(command: str, target: str, argv: list[str], say: Callable[[str], object] = _complain) -> int:
    """Call `target`, a "module:function" that takes the flags and gives the exit status. `say` takes a failure."""
    try:
        return resolve_name(target)(argv) or 0
    except KeyboardInterrupt as stop:
        say(printable(f"\ntrainboost {command}: {str(stop) or 'interrupted'}"))
        return stop.status if isinstance(stop, Interrupted) else 130
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        expected = isinstance(error, ValueError | OSError)
        message = error if expected else f"{type(error).__name__}: {error}\nSet {DEBUG_VARIABLE}=1 for the traceback."
        if is_out_of_memory(error):
            message = f"It ran out of memory. {_LESS_MEMORY.get(command, 'Free some, or use a larger machine.')}"
        say(printable(f"trainboost {command}: error: {message}"))
        return 2
