"""Turns a command's failure into one message and an exit status."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

from trainboost_cli.terminal import printable, quiet_bitsandbytes

DEBUG_VARIABLE = "TRAINBOOST_DEBUG"
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))

_LESS_MEMORY = {
    "verify": "Lower --per_device_train_batch_size or --max_length.",
    "generate": "Lower --batch_size, or leave the weights on disk with --memory_budget.",
    "evaluate": "Lower --batch_size, and run it again. It goes on where it stopped.",
    "chat": "Leave the weights on disk with --memory_budget.",
    "quantize": "Lower --samples or --max_length.",
}


class Interrupted(KeyboardInterrupt):
    """A signal ended the command. The message is for the user."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """A budget's refusal is left out, since it has a message of its own."""
    from trainboost_kit.host import memory  # only after a failure, so that commands start quickly

    return memory.is_out_of_memory(error) and not isinstance(error, memory.OverBudgetError)


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Handle these signals inside the block. One that is ignored, as SIGHUP is under nohup, stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [
        each for each in numbers if is_main and (each == signal.SIGINT or signal.getsignal(each) != signal.SIG_IGN)
    ]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _interrupt(process: int, number: int, frame: Any) -> None:
    if os.getpid() != process:  # a forked worker, which its pool ends this way
        os._exit(128 + number)
    raise Interrupted(f"ended by {signal.Signals(number).name}", number)


def _complain(message: str) -> None:
    with suppress(OSError):  # the terminal may have closed
        print(message, file=sys.stderr)


def guarded(
    command: str, target: str, argv: list[str], say: Callable[[str], object] = _complain, /, **more: Any
) -> int:
    """Call `target`, a "module:function" that takes the flags and `more`, and return the exit status.

    A failure's message goes to `say`.
    """
    quiet_bitsandbytes("--verbose" not in argv)
    try:
        with handling(STOP_SIGNALS[1:], partial(_interrupt, os.getpid())):  # so that what is half written is removed
            return resolve_name(target)(argv, **more) or 0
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
        say(printable("\n".join([f"trainboost {command}: error: {message}", *getattr(error, "__notes__", ())])))
        return 2
