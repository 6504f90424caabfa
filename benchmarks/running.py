"""What the benchmarks share."""

import shlex
import subprocess
import sys
from pathlib import Path

OUTPUT = Path("outputs/benchmarks")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(*arguments: object) -> None:
    """Print a command, and run it."""
    command = [str(argument) for argument in arguments]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command]).returncode:
        sys.exit(status)


def trainboost(*arguments: object) -> str:
    """Print a command, run it, and give what it printed."""
    command = [str(argument) for argument in arguments]
    print(f"\n$ trainboost {shlex.join(command)}", flush=True)
    done = subprocess.run([sys.executable, "-m", "trainboost_cli", *command], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout
