"""Counts what the host asks of the simulated GPU, from every thread."""

import ctypes
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from trainboost_devtools.pretend_gpu.installing import State


@dataclass(frozen=True)
class Wait:
    """A point at which the host would stand still until the GPU had caught up."""

    op: str
    where: str
    """The innermost source line outside torch, as `path:number`, or "backward" inside one of torch's gradients."""


@dataclass
class Counts:
    aten: Counter[str] = field(default_factory=Counter)
    """Launches by op, such as "aten::mm". Views and `empty` launch nothing."""
    triton: Counter[str] = field(default_factory=Counter)
    """Launches by kernel, as `module.function`."""
    replays: int = 0
    """Launches of whole CUDA graphs."""
    waits: list[Wait] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return self.aten.total() + self.triton.total() + self.replays


OPEN: list[Counts] = []


@contextmanager
def counting() -> Iterator[Counts]:
    """May be nested. It slows each op down, so don't take times inside it."""
    watcher, counts = ctypes.c_void_p.in_dll(State.library, "pretend_watcher"), Counts()
    OPEN.append(counts)
    watcher.value = ctypes.cast(_watch, ctypes.c_void_p).value
    try:
        yield counts
    finally:
        OPEN[:] = [each for each in OPEN if each is not counts]
        if not OPEN:
            watcher.value = None


def note_launch(op: str) -> None:
    for counts in OPEN:
        counts.aten[op] += 1


def note_wait(op: str) -> None:
    for counts in OPEN:
        counts.waits.append(Wait(op, _calling_line()))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int)
def _watch(op: bytes, launches: int, waits: int) -> None:
    if launches:
        note_launch(op.decode())
    if waits:
        note_wait(op.decode())


def _calling_line() -> str:
    inner = tuple(f"{Path(file).parent}/" for file in (__file__, str(sys.modules["torch"].__file__)))
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(inner):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "backward"
