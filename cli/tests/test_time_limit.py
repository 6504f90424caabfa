"""The user's code is stopped when it hangs, in whatever way, and leaves nothing running."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from trainboost_cli.methods import time_limit
from trainboost_cli.methods.time_limit import MainThreadLoop, TimeLimit


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(time_limit, "_REPEAT", 0.05)


def spins():
    while True:
        pass


def catches_errors():
    while True:
        with suppress(Exception):
            spins()


def catches_everything():
    while True:
        try:
            time.sleep(100)
        except BaseException:
            continue


def hides_it():
    with suppress(BaseException):
        spins()
    return "fine"


def reads():
    ends = os.pipe()
    try:
        os.read(ends[0], 1)
    finally:
        for end in ends:
            os.close(end)


HANGS = {
    **{each.__name__: each for each in (spins, catches_errors, catches_everything, hides_it, reads)},
    "sleeps": lambda: time.sleep(100),
    "power": lambda: eval("9**9**9**9"),
    "regex": lambda: re.match(r"(a+)+$", 60 * "a" + "b"),
    "shell": lambda: subprocess.run("sleep 100 | sleep 100", shell=True, check=False),
    "system": lambda: os.system("sleep 100"),
}


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    try:
        return asyncio.run_coroutine_threadsafe(gather(), loop := MainThreadLoop()).result()
    finally:
        loop.close()


@pytest.mark.parametrize("kind", HANGS)
def test_a_call_that_hangs_is_stopped(kind):
    tracer, handler = sys.gettrace(), signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimeoutError, match=r"after 0\.05 seconds"):
        TimeLimit(0.05)(HANGS[kind])()
    assert (sys.gettrace(), signal.getsignal(signal.SIGALRM)) == (tracer, handler)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_only_the_processes_that_the_call_started_are_ended():
    def start():
        started.append(subprocess.Popen(["sleep", "100"]))

    def waits():
        pool.submit(start).result()  # as a logger's thread might, meanwhile
        start()
        started[-1].wait()

    async def awaits():
        start()
        await asyncio.sleep(100)

    async def delegates():
        await asyncio.to_thread(lambda: (start(), started[-1].wait()))

    started = []
    with ThreadPoolExecutor(1) as pool:
        start()  # as a data loader does, just before a `reset`
        with pytest.raises(TimeoutError):
            TimeLimit(0.2)(waits)()
        together(TimeLimit(0.2)(awaits)(), TimeLimit(0.2)(delegates)())
    for each in started:
        each.terminate()
    assert [each.wait() == -signal.SIGTERM for each in started] == [True, True, False, False, False]


def test_async_calls_run_together_and_only_those_that_hang_are_stopped():
    limit, meeting, threads = TimeLimit(0.3), asyncio.Barrier(2), []

    async def meets():
        await meeting.wait()
        return await asyncio.sleep(0.01, "met")

    async def blocks():
        await asyncio.sleep(0)
        HANGS["power"]()

    async def waits():
        await asyncio.sleep(100)

    async def delegates():
        await asyncio.to_thread(lambda: (threads.append(threading.current_thread()), spins()))

    async def exits():
        sys.exit(3)

    found = together(*(limit(each)() for each in (meets, meets, blocks, waits, delegates, exits)))
    assert found[:2] == ["met", "met"]
    assert [*map(type, found[2:])] == [TimeoutError, TimeoutError, TimeoutError, RuntimeError]
    threads[0].join(10)
    assert not threads[0].is_alive()


def test_ctrl_c_passes_through_a_call():
    async def interrupted():
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        TimeLimit(100)(signal.raise_signal)(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        together(TimeLimit(100)(interrupted)())
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
