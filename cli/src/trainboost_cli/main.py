"""Picks the command. It imports nothing heavy, so `--help` is instant."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version

from trainboost_cli.failures import guarded
from trainboost_cli.methods import SUMMARIES
from trainboost_kit.host.progress import show_progress

COMMAND_GROUP = "trainboost.commands"

_COMMANDS = {
    "plan": "say whether a job fits in memory, and choose the fastest way that does",
    "train": "another name for `sft`",
    **SUMMARIES,
    "evaluate": "score models or adapters on your data, and say whether they differ",
    "sweep": "try several settings of a job, and keep the best run",
    "verify": "check on your model and data that every gradient equals stock's",
    "bench": "race stock TRL and trainboost on your model and data",
    "generate": "answer a prompt with a model or adapter",
    "chat": "talk to a model or adapter",
    "plugins": "list the installed plugins, their options and back ends",
}
# Commands that arrive through entry points. This table only describes them, and names their package.
_PLUGIN_COMMANDS = {
    "quantize": ("make a GPTQ checkpoint from a dense model", "trainboost-peft"),
    "merge": ("fold an adapter into dense weights", "trainboost-peft"),
    "export": ("write a checked GGUF file for llama.cpp and Ollama", "trainboost-peft"),
    "shard": ("copy a checkpoint into one file for each layer", "trainboost-streaming"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        argv = sys.argv[1:]
        show_progress()
    argv = list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's code page may lack what the data holds
        sys.stdout.reconfigure(errors="backslashreplace")
    targets = {entry.name: entry.value for entry in entry_points(group=COMMAND_GROUP)}
    targets |= {name: f"trainboost_cli.commands.{name}:run" for name in _COMMANDS}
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
    if command in SUMMARIES:
        return guarded(command, targets["train"], argv[1:], command=command)
    return guarded(command, targets[command], argv[1:])
