"""One task's process. It reads the task from a pipe, and writes back ("start" | "result" | "ready", ...) messages."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

import torch

from trainboost_devtools.gpu_check.plan import Check, CheckSettings, Task
from trainboost_devtools.gpu_check.results import OUT_OF_MEMORY, Result, describe


def serve(pipe: Connection) -> None:
    settings: CheckSettings
    task: Task
    settings, task = pipe.recv()
    is_emulated = settings.device == "cpu" and task.checks[0].arguments.get("arm") != "Unsloth"
    with import_module("trainboost_kit.testing.interpreter").interpreted() if is_emulated else nullcontext():
        turns = [(check, _attempt(pipe, settings, check, partial(_begin, settings, check))) for check in task.checks]
        if turns := [(check, turn) for check, turn in turns if turn is not None]:
            pipe.send(("ready",))
            pipe.recv()
            for check, turn in turns:
                _attempt(pipe, settings, check, turn)


def _begin(settings: CheckSettings, check: Check) -> Any:
    if check.arguments.get("arm") == "Unsloth":
        import_module("unsloth")
    return resolve_name(f"trainboost_devtools.gpu_check.{check.function}")(settings, **check.arguments)


def _attempt(pipe: Connection, settings: CheckSettings, check: Check, function: Callable[[], Any]) -> Any:
    """Send the result, or return what is left for this worker's turn."""
    pipe.send(("start", check.name))
    try:
        outcome = function()
        if settings.device == "cuda":
            torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        outcome = Result("note" if check.is_peer else "NOT RUN", OUT_OF_MEMORY)
    except Exception as error:
        traceback.print_exc()
        outcome = Result("note" if check.is_peer else "FAILED", describe(error))
    if isinstance(outcome, Result):
        pipe.send(("result", check.name, outcome))
    gc.collect()
    if settings.device == "cuda":
        torch.cuda.synchronize()  # after a CUDA fault this raises, and a new process gets the other checks
        torch.cuda.empty_cache()
    return None if isinstance(outcome, Result) else outcome


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    sys.stdout.flush()
    os._exit(0)  # an orderly exit takes seconds, while the next turn waits
