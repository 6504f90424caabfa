"""Runs a function on several ranks. They are forked, so they start at once and can run any closure."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from trainboost_devtools import pretend_gpu

T = TypeVar("T")


class RankFailure(Exception):
    """The first rank that failed, with its traceback or exit code."""


def on_ranks(count: int, function: Callable[[], T], timeout: float = 120) -> list[T]:
    """What `function` gives on each rank. They meet through a file, and talk over gloo on loopback.

    On a simulated GPU, they keep NCCL's rules.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        ranks = [context.Process(target=_run, args=(function, rank, count, folder, timeout)) for rank in range(count)]
        deadline = time.monotonic() + timeout
        try:
            for process in ranks:
                process.start()
            while (running := [each for each in ranks if each.is_alive()]) and not any(p.exitcode for p in ranks):
                if not wait([each.sentinel for each in running], deadline - time.monotonic()):
                    raise RankFailure(f"The ranks were still running after {timeout} seconds.")
            if any(codes := [process.exitcode for process in ranks]):
                errors = sorted(folder.glob("error-*"))
                raise RankFailure(f"exit codes {codes}\n{errors[0].read_text() if errors else ''}")
        finally:
            for process in filter(lambda each: each.is_alive(), ranks):
                process.kill()
                process.join()
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(count)]


def _run(function: Callable[[], object], rank: int, count: int, folder: Path, timeout: float) -> None:
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
    sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(size) for name, size in sizes.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        backend = "nccl" if pretend_gpu.is_installed() else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=timeout), count, rank)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function()))
        dist.barrier()
    except BaseException:
        (folder / f"error-{time.time_ns()}").write_text(f"On rank {rank}:\n{traceback.format_exc(-8)}")
        os._exit(1)
    os._exit(0)
