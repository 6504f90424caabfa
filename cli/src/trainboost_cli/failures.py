"""Turns a command's failure into one message and an exit status."""

import os
import sys
from collections.abc import Callable
from pkgutil import resolve_name

from trainboost_cli.terminal import printable

DEBUG_VARIABLE = "TRAINBOOST_DEBUG"

_LESS_MEMORY = {
    "verify": "Lower --per_device_train_batch_size or --max_length.",
    "generate": "Lower --batch_size, or leave the weights on disk with --memory_budget.",
    "quantize": "Lower --samples or --max_length.",
}


class Interrupted(KeyboardInterrupt):
    """A signal ended the command. The message is for the user."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
    is_from_torch = isinstance(error, RuntimeError | OSError) and any(each in str(error).lower() for each in words)
    return is_from_torch or isinstance(error, MemoryError)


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
