"""Stops the user's code when it takes too long.

It runs on the main thread, under an alarm. Only a signal ends a blocking read or a huge power, and another process
couldn't share an environment's state with the rewards.
"""

import asyncio
import ctypes
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from functools import partial, wraps
from inspect import currentframe, iscoroutinefunction
from pathlib import Path
from typing import Any

import psutil

from trainboost_cli.failures import handling

_REPEAT = 0.5  # seconds for the code to clean up in


class _Expired(BaseException):
    """No `except Exception` catches it."""


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._is_armed = seconds, False
        self._blocked = 0.0
        """For how long calls that hung have held up the others."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, which raises TimeoutError if it takes too long, and can't exit the program."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._run(partial(function, *args, **kwargs))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            started, end = set[int](), self._now() + self._seconds
            task = asyncio.ensure_future(self._in_steps(function(*args, **kwargs), started))
            while not task.done():
                if self._now() >= end:
                    _kill(started & _children())
                    task.cancel()
                    await asyncio.wait([task], timeout=_REPEAT)
                    raise self._error()
                await asyncio.wait([task], timeout=end - self._now())
            return task.result()

        return wraps(function)(call_async if iscoroutinefunction(function) else call)

    def _now(self) -> float:
        return time.monotonic() - self._blocked

    def _error(self) -> TimeoutError:
        return TimeoutError(f"Timed out after {self._seconds:g} seconds.")

    @types.coroutine
    def _in_steps(self, coroutine: Coroutine[Any, Any, Any], started: set[int]) -> Generator[Any, Any, Any]:
        """Each stretch between two awaits runs under the alarm, since it may block. `started` gets its processes."""
        step: Callable[[], Any] = partial(coroutine.send, None)
        while True:
            earlier = _children(*threading.enumerate())
            try:
                awaited = self._run(step)
            except StopIteration as end:
                return end.value
            started |= _children() - earlier
            try:
                step = partial(coroutine.send, (yield awaited))
            except asyncio.CancelledError as error:
                step = partial(coroutine.throw, error)

    def _run(self, function: Callable[[], Any]) -> Any:
        if self._is_armed or threading.current_thread() is not threading.main_thread():  # called by another tool
            return function()
        here, began, tracer, alarms = currentframe(), time.monotonic(), sys.gettrace(), []
        earlier = _children(*threading.enumerate())

        def stop(number: int, frame: Any) -> None:
            if frame is here:  # the call has just ended
                return
            alarms.append(number)
            _kill(_children() - earlier)
            if len(alarms) > 1:  # it has caught the first, so raise again in its `except` clause
                sys.settrace(lambda *unused: None)
                while frame and frame is not here:
                    frame.f_trace, frame = _raise_at_next_line, frame.f_back
            raise _Expired

        # `os.system` heeds no alarm until its command has ended.
        backstop = threading.Timer(self._seconds + _REPEAT, lambda: _kill(_children() - earlier))
        with handling([signal.SIGALRM], stop), redirect_stdout(sys.stderr):  # `generate` prints its answers there
            backstop.start()
            self._is_armed = True
            signal.setitimer(signal.ITIMER_REAL, self._seconds, _REPEAT)
            try:
                result = function()
            except SystemExit as error:
                raise RuntimeError(f"It tried to exit, with {error.code!r}.") from None
            except (Exception, _Expired):
                if not alarms:
                    raise
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                backstop.cancel()
                self._is_armed = False
                if alarms:
                    sys.settrace(tracer)
                    self._blocked += time.monotonic() - began
        if alarms:
            raise self._error()
        return result


def _raise_at_next_line(frame: Any, event: str, argument: Any) -> Any:
    if event == "line":
        raise _Expired
    return _raise_at_next_line


def _children(*threads: threading.Thread) -> set[int]:
    """The processes that these threads started, by default the main one. Only Linux tells."""
    found = set[int]()
    for thread in threads or [threading.main_thread()]:
        with suppress(OSError):
            found.update(map(int, Path(f"/proc/self/task/{thread.native_id}/children").read_bytes().split()))
    return found


def _kill(processes: set[int]) -> None:
    for number in processes:
        with suppress(psutil.Error):
            for each in (process := psutil.Process(number), *process.children(recursive=True)):
                with suppress(psutil.Error):
                    each.kill()


class MainThreadLoop(asyncio.SelectorEventLoop):
    """Runs what `asyncio.run_coroutine_threadsafe` gives it there and then, where the alarm reaches it."""

    def call_soon_threadsafe(self, callback: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if self.is_running() or threading.current_thread() is not threading.main_thread():
            return super().call_soon_threadsafe(callback, *args, **kwargs)
        before = asyncio.all_tasks(self)
        callback(*args)
        for task in asyncio.all_tasks(self) - before:
            self.run_until_complete(task)
        return None

    def run_forever(self) -> None:
        try:
            super().run_forever()
        except KeyboardInterrupt:  # each call that it leaves unfinished would print a traceback
            self.set_exception_handler(lambda *unused: None)
            raise

    def run_in_executor(self, executor: Any, function: Any, *args: Any) -> Any:  # type: ignore[override]
        """For `asyncio.to_thread`. A pool's thread would outlive a call that timed out, and hold up the exit."""
        if executor is not None:
            return super().run_in_executor(executor, function, *args)

        def work() -> None:
            with suppress(_Expired):
                try:
                    result.set_result(function(*args))
                except (Exception, SystemExit) as error:
                    result.set_exception(error)

        def stop(future: asyncio.Future[Any]) -> None:
            if future.cancelled() and thread.is_alive():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Expired)
                )
                _kill(_children(thread))

        result, thread = Future[Any](), threading.Thread(target=work, daemon=True)
        result.set_running_or_notify_cancel()
        (awaited := asyncio.wrap_future(result, loop=self)).add_done_callback(stop)
        thread.start()
        return awaited
