"""Lets several threads use one model. What a call must tell code that gets none of its arguments is kept here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

T = TypeVar("T")

_PATIENCE = 120.0  # seconds; after Ctrl-C, a forward may never say that it has ended


class _ThreadState(threading.local):
    """What compiled code reads too, or what outlasts a `with` block. Anything else is a `PerThread` of its owner.

    Not a `ContextVar`, which torch.compile can't read.
    """

    def __init__(self) -> None:
        self.calls: tuple[Any, ...] = ()
        """The `Call` of each model that is running, innermost last."""
        self.context: Any = None
        """The `ForwardContext`, while a backbone runs on a flat batch."""
        self.layer_context: Any = None
        """The one that a layer's attention was given, for the MLP after it."""
        self.shared_input: Any = None
        """The projections that share their work, while their attention layer runs."""
        self.budgets: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """For each activation budget, this thread's batch and the checkpoints that await backward."""
        self.overrides: dict[tuple[int, str], Any] = {}
        """The values of `PerThread` attributes."""


THREAD = _ThreadState()


class PerThread(Generic[T]):
    """An attribute that has its default, except inside `in_this_thread`. Compiled code always sees the default."""

    def __init__(self, default: T) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if torch.compiler.is_compiling():
            return self._default
        return THREAD.overrides.get((id(instance), self._name), self._default)


@contextmanager
def in_this_thread(instance: object, name: str, value: Any) -> Iterator[None]:
    """Give a `PerThread` attribute a value for the length of a block."""
    outer = THREAD.overrides
    THREAD.overrides = outer | {(id(instance), name): value}
    try:
        yield
    finally:
        THREAD.overrides = outer


class SharedLock:
    """Any number of threads may run a model's forward, unless one of them needs to change the model for a moment."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: set[int] = set()
        self._owner: int | None = None

    def enter(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._owner in (None, thread) or thread in self._running)
            self._running.add(thread)

    def leave(self) -> None:
        with self._changed:
            self._running.discard(threading.get_ident())
            self._changed.notify_all()

    @contextmanager
    def shared(self) -> Iterator[None]:
        was_running = threading.get_ident() in self._running
        self.enter()
        try:
            yield
        finally:
            if not was_running:
                self.leave()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits until no other thread is in a forward, and holds new ones back. It may be used inside a forward."""
        thread = threading.get_ident()
        was_running = thread in self._running
        self.leave()  # or two threads that both ask would wait for each other
        with self._changed:
            self._changed.wait_for(lambda: self._owner in (None, thread))
            outer, self._owner = self._owner, thread
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._running, _PATIENCE)
                self._running.clear()  # so that nobody waits for them again
            yield
        finally:
            with self._changed:
                self._owner = outer
                self._running |= {thread} if was_running else set()
                self._changed.notify_all()


_LOCKS: WeakKeyDictionary[nn.Module, SharedLock] = WeakKeyDictionary()


def lock_of(backbone: nn.Module) -> SharedLock:
    return _LOCKS.get(backbone) or _LOCKS.setdefault(backbone, SharedLock())
