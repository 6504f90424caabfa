"""Runs tasks in waves: they compile side by side, and then take turns with the machine to themselves."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

from trainboost_devtools.gpu_check.plan import Check, CheckSettings, Task
from trainboost_devtools.gpu_check.results import OUT_OF_MEMORY, Result

_WORKER = "trainboost_devtools.gpu_check.worker"
_CONTEXT_GIB = 0.8  # what a process holds on the GPU while it waits
_TURN_SECONDS = 7


@dataclass(frozen=True)
class Limits:
    workers: int
    gib: float
    seconds: float
    """For the whole run."""
    timeout: float
    """For one check, not counting the time that it waits."""
    patience: float = 100
    """How long a wave waits for its slowest workers. They are then paused, and go on in the next wave."""


class Worker:
    def __init__(self, task: Task, settings: CheckSettings, environment: Mapping[str, str], logs: Path) -> None:
        self.task, self.left = task, {check.name: check for check in task.checks}
        self.current, self.spent, self.is_ready = task.checks[0].name, 0.0, False
        self.log = logs / f"{file_name(self.current)}.log"
        self.pipe, theirs = Pipe()
        with theirs, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", _WORKER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=settings.checkpoints,  # peers leave their caches in the working folder
                env=environment,
                process_group=0,  # so that signals reach its compilers too
            )
        self.pipe.send((settings, task))

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.pipe.close()


class Scheduler:
    def __init__(
        self,
        settings: CheckSettings,
        limits: Limits,
        logs: Path,
        environment: Callable[[Task], Mapping[str, str]],
        on_result: Callable[[Check, Result], None],
    ) -> None:
        self._settings, self._limits, self._logs = settings, limits, logs
        self._environment, self._on_result = environment, on_result
        self._queue: deque[Task] = deque()
        self._workers: list[Worker] = []
        self._deadline = time.monotonic() + limits.seconds

    def run(self, tasks: Iterable[Task]) -> None:
        """Checks that time doesn't reach get no result."""
        self._queue.extend(tasks)
        try:
            while (self._queue or self._workers) and self._time_left() > 0:
                self._prepare()
                self._take_turns()
        finally:
            for worker in self._workers:
                worker.end()

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _prepare(self) -> None:
        start = time.monotonic()
        while self._time_left() > 0:
            while self._queue and self._has_room(self._queue[0]):
                task = self._queue.popleft()
                self._workers.append(Worker(task, self._settings, self._environment(task), self._logs))
            busy = [worker for worker in self._workers if not worker.is_ready]
            ready = len(self._workers) - len(busy)
            is_late = time.monotonic() - start > self._limits.patience or self._time_left() < _TURN_SECONDS * ready
            if not busy or (ready and is_late):
                return
            self._listen(busy)

    def _has_room(self, task: Task) -> bool:
        busy = [worker.task.gib for worker in self._workers if not worker.is_ready]
        in_wave = task.takes_turn + sum(worker.task.takes_turn for worker in self._workers)
        held = task.gib + sum(busy) + _CONTEXT_GIB * (len(self._workers) - len(busy))
        may_share = not task.runs_alone and not any(worker.task.runs_alone for worker in self._workers)
        return not self._workers or (
            may_share
            and len(busy) < self._limits.workers
            and held <= 0.9 * self._limits.gib
            and in_wave <= min(0.19 * self._limits.gib / _CONTEXT_GIB, 2 * self._limits.workers)
        )

    def _take_turns(self) -> None:
        paused = [worker for worker in self._workers if not worker.is_ready]
        for worker in paused:
            worker.signal(signal.SIGSTOP)
        for worker in [worker for worker in self._workers if worker.is_ready]:
            if self._time_left() > 0:
                with suppress(OSError):  # it died as it waited, which listening finds
                    worker.pipe.send("go")
                while worker in self._workers and self._time_left() > -2 * _TURN_SECONDS:
                    self._listen([worker])
        for worker in paused:
            worker.signal(signal.SIGCONT)

    def _listen(self, workers: list[Worker]) -> None:
        start = time.monotonic()
        heard = wait([worker.pipe for worker in workers], timeout=0.5)
        waited = time.monotonic() - start
        for worker in workers:
            worker.spent += waited
            if worker.pipe in heard:
                self._read(worker)
            elif worker.spent > self._limits.timeout:
                self._retire(worker, f"no result within {self._limits.timeout:g} s")

    def _read(self, worker: Worker) -> None:
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            last = worker.log.read_text(errors="replace").strip().rpartition("\n")[2]
            self._retire(worker, f"its process died: {last[:200]}")
            return
        match message:
            case ("start", name):
                worker.current, worker.spent = name, 0
            case ("ready",):
                worker.is_ready = True
            case ("result", name, result):
                check = worker.left.pop(name)
                self._on_result(check, result)
                if result.text == OUT_OF_MEMORY and len(self._workers) > 1:  # the others hold some
                    self._queue.append(replace(worker.task, checks=[check], runs_alone=True))
                if not worker.left:
                    self._retire(worker, "")

    def _retire(self, worker: Worker, reason: str) -> None:
        """Fail the check that was running, and move the worker's other checks to a new process."""
        worker.end()
        self._workers.remove(worker)
        if check := worker.left.pop(worker.current, None):
            self._on_result(check, Result("note" if check.is_peer else "FAILED", reason))
        if worker.left:
            self._queue.appendleft(replace(worker.task, checks=list(worker.left.values())))


def file_name(name: str) -> str:
    return re.sub(r"\W+", "-", name)
