"""Runs a function on a fresh simulated GPU, in a fork of one server process that has already paid for the imports."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from trainboost_devtools.pretend_gpu.building import build_library
from trainboost_devtools.pretend_gpu.installing import Machine, install

T = TypeVar("T")


def call(function: Callable[[], T], machine: Machine = Machine()) -> T:  # noqa: B008
    """What `function` gives there. It and its result must pickle."""
    build_library()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloading"])
    with ProcessPoolExecutor(1, context, _enter, (machine, dict(os.environ))) as pool:
        worker = pool.submit(os.getpid).result()
        try:
            return pool.submit(function).result()
        except BaseException:  # after a timeout, the pool would wait for it
            for child in multiprocessing.active_children():
                if child.pid == worker:
                    child.kill()
            raise


def _enter(machine: Machine, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    install(machine)
    multiprocessing.set_start_method(None, force=True)
