"""Says what a command is busy with: on one line that a terminal redraws, or now and then in a log.

Code only names its phases. Nothing is shown until the process's owner calls `show_progress`, so a script stays quiet.
"""

import atexit
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import TypeVar

_Item = TypeVar("_Item")

# Seconds: between redraws, and of silence before a log gets a phase's first line, and each later one.
_TICK, _FIRST_LINE, _NEXT_LINE = 0.2, 1.0, 10.0


@dataclass(eq=False)
class Phase:
    title: str
    total: int | None = None
    done: int = 0
    began: float = field(default_factory=time.monotonic)
    is_logged: bool = False

    def __str__(self) -> str:
        seconds, of_total = time.monotonic() - self.began, f" of {self.total:,}" if self.total else ""
        figures = [f"{self.done:,}{of_total}"] if self.done or self.total else []
        if seconds >= 1 and self.total and 0 < self.done < self.total:
            figures.append(f"{timedelta(seconds=round(seconds * (self.total / self.done - 1)))} left")
        elif seconds >= 1:
            figures.append(f"{timedelta(seconds=round(seconds))} so far")
        return f"{self.title}: {', '.join(figures)}" if figures else f"{self.title}..."


class StatusLine:
    """Shows the innermost phase on standard error, and makes way for whatever else is printed."""

    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self.is_on, self._redraws = False, False
        self.lock: AbstractContextManager[object] = nullcontext()
        self._width, self._last_write, self._is_mid_line = 0, float("-inf"), False

    def open(self, redraws: bool) -> None:
        self.lock, self._redraws, self.is_on = threading.RLock(), redraws, True
        threading.Thread(target=self._keep_drawing, daemon=True).start()

    def abandon(self) -> None:
        """After a fork, and as Python exits, the drawing thread is gone, and may have taken the lock with it."""
        self.is_on, self.lock, self._width = False, nullcontext(), 0

    def close(self) -> None:
        with self.lock:
            self.erase()
            self.abandon()

    def draw(self) -> None:
        with self.lock, suppress(OSError, IndexError):  # the terminal may have closed, or the phase ended
            if not self.is_on:
                return
            current = self.phases[-1]
            # An unfinished line is a progress bar's, which says enough while it moves.
            wait = _NEXT_LINE if current.is_logged or self._is_mid_line else _FIRST_LINE
            if self._redraws and not self._is_mid_line:
                text = str(current)[: (os.get_terminal_size(2).columns or 80) - 1]
                os.write(2, f"{text:{self._width}}\r".encode(errors="replace"))
                self._width = len(text)
            elif time.monotonic() - self._last_write >= wait:
                text = "\n" * self._is_mid_line + ("" if self._redraws else f"{current}\n")
                os.write(2, text.encode(errors="replace"))
                current.is_logged, self._last_write, self._is_mid_line = True, time.monotonic(), False

    def erase(self) -> None:
        with self.lock, suppress(OSError):
            width, self._width = self._width, 0
            if width:
                os.write(2, b" " * width + b"\r")

    def write(self, stock: Callable[[str], int], text: str) -> int:
        with self.lock:
            if text:
                self.erase()
                self._last_write, self._is_mid_line = time.monotonic(), not text.endswith("\n")
            return stock(text)

    def _keep_drawing(self) -> None:
        while self.is_on:
            time.sleep(_TICK)
            self.draw()


_STATUS = StatusLine()


def show_progress() -> None:
    """Show phases for the rest of this process."""
    if sys.__stderr__ is None:  # it was closed, so its descriptor may become a file's
        return
    streams = [each for each in (sys.__stdout__, sys.__stderr__) if each]
    for stream in streams:
        if os.path.sameopenfile(stream.fileno(), 2):
            vars(stream)["write"] = partial(_STATUS.write, stream.write)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_STATUS.abandon)
    atexit.register(_STATUS.close)
    # A pipe's reader, such as `tee`, may print over a redrawn line at any time.
    is_piped = any(stat.S_ISFIFO(os.fstat(each.fileno()).st_mode) for each in streams)
    _STATUS.open(redraws=os.isatty(2) and not is_piped)


@contextmanager
def phase(title: str, total: int | None = None) -> Iterator[Phase]:
    """Name what the block or the decorated function does. To show how far it is, raise the phase's `done`."""
    _STATUS.phases.append(current := Phase(title, total))
    try:
        _STATUS.draw()
        yield current
    finally:
        _STATUS.phases.remove(current)
        _STATUS.erase()


def track(items: Iterable[_Item], title: str, total: int | None = None) -> Iterator[_Item]:
    """Yields the items, in a phase that counts them."""
    with phase(title, len(items) if isinstance(items, Sized) else total) as current:
        for item in items:
            yield item
            current.done += 1
