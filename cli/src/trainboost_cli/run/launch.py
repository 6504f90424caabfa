"""`--nproc`: runs the same command on each rank through torchrun, and reports the first failure."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.failures import guarded
from trainboost_cli.job.flags import TORCHRUN_KEYS
from trainboost_kit.host.commands import Parser, importing
from trainboost_kit.host.progress import show_progress

_FAILURES = "TRAINBOOST_FAILURE_FOLDER"
_LAUNCHER = "TRAINBOOST_LAUNCHER"
_DEFAULTS: dict[str, Any] = {"nproc": 1, "nnodes": 1, "node_rank": 0, "master_addr": None, "master_port": 29500}
_KEYS = (*_DEFAULTS, *TORCHRUN_KEYS)
_LINGER_SECONDS = 3
_LOST = "lost another rank"
_RESUME = "Finished checkpoints are intact: add --resume_from_checkpoint to go on from the last."


def take_settings(parser: Parser, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the launch settings from the job's, and return them. None if this process should train, not launch."""
    given = {name: settings.pop(name) for name in _KEYS if name in settings}
    if not given or _FAILURES in os.environ:
        return None
    if "LOCAL_RANK" in os.environ:
        parser.error(f"A launcher has started the ranks already. Drop --{next(iter(given))}")
    ranks = _DEFAULTS | given
    if not all(type(ranks[name]) is int and ranks[name] > 0 for name in ("nproc", "nnodes", "master_port")):
        parser.error("--nproc, --nnodes and --master_port must be at least 1")
    if ranks["node_rank"] not in range(ranks["nnodes"]):
        parser.error(f"--node_rank must be from 0 to {ranks['nnodes'] - 1}")
    if ranks["nnodes"] > 1 and not {"node_rank", "master_addr"} <= given.keys():
        parser.error("With several machines, each needs its --node_rank, and machine 0's --master_addr")
    return ranks


def run_ranks(ranks: dict[str, Any], command: str, argv: list[str]) -> int:
    with importing():
        import torch
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if 0 < torch.cuda.device_count() < ranks["nproc"]:
        raise ConfigurationError(
            f"--nproc is {ranks['nproc']}, but {torch.cuda.device_count()} GPUs are visible. Lower it."
        )
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks["nproc"])))
    # After a signal, the ranks finish their step and save.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
    flags = [f"--nproc-per-node={ranks['nproc']}", f"--nnodes={ranks['nnodes']}"]
    if ranks["nnodes"] == 1:
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    else:
        flags += [f"--{name}={ranks[name]}" for name in ("node_rank", "master_addr", "master_port")]
    flags += [f"--{name}={ranks[name]}" for name in TORCHRUN_KEYS if name in ranks]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        flags.append("--signals-to-handle=SIGTERM,SIGINT,SIGQUIT")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, _lingering_store(ranks):
        os.environ[_FAILURES], os.environ[_LAUNCHER] = folder, str(os.getpid())
        try:
            torchrun.run(torchrun.parse_args([*flags, "--module", "--", __name__, command, *argv]))
        except SignalException as stop:
            messages = [path.read_text() for path in sorted(Path(folder).iterdir())]
            print(messages[0] if messages else f"\ntrainboost {command}: interrupted", file=sys.stderr)
            return 128 + stop.sigval
        except ChildFailedError as error:
            print(_first_failure(error.failures, Path(folder), command), file=sys.stderr)
            return 2
        finally:
            del os.environ[_FAILURES], os.environ[_LAUNCHER]
    return 0


@contextmanager
def _lingering_store(ranks: dict[str, Any]) -> Iterator[None]:
    """Keep the store open a little longer. torchrun closes it as the last machine leaves, which prints a traceback."""
    from torch.distributed import DistNetworkError, TCPStore

    if ranks["nnodes"] == 1 or ranks["node_rank"]:
        yield
        return
    host, port = ranks["master_addr"], ranks["master_port"]
    try:
        store = TCPStore(host, port, is_master=True, multi_tenant=True, wait_for_workers=False)
    except DistNetworkError as error:
        raise ConfigurationError(
            f"Machine 0 can't listen at {host}:{port}. Check --master_addr, and give a free --master_port."
        ) from error
    yield
    time.sleep(_LINGER_SECONDS)
    del store


def drop_settings(settings: dict[str, Any]) -> None:
    """Remove the launch settings, for commands that run a `train` job's file in one process."""
    for name in _KEYS:
        settings.pop(name, None)


def _first_failure(failures: dict[int, Any], folder: Path, command: str) -> str:
    """The failure that caused the rest: once a rank is gone, the others fail too, or get SIGTERM."""
    by_signal = {rank: -failure.exitcode for rank, failure in failures.items() if failure.exitcode < 0}
    killed = {rank: number for rank, number in by_signal.items() if number != signal.SIGTERM}
    messages = sorted(folder.iterdir())
    # On GPUs the others wait for a rank that failed, until torchrun kills them.
    if messages and not (killed and any(effect in messages[0].read_text() for effect in (_LOST, "SIGTERM"))):
        return messages[0].read_text()
    for rank, number in (killed or by_signal).items():
        guess = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
        return f"trainboost {command}: error: Rank {rank} was killed by {signal.Signals(number).name}{guess}. {_RESUME}"
    return f"trainboost {command}: error: Rank {min(failures)} failed, as shown above. {_RESUME}"


def _leave_message(command: str, message: str) -> None:
    if "by peer" in message:  # gloo's words for a rank that is gone, here on another machine
        message = f"trainboost {command}: error: Rank {os.environ['RANK']} {_LOST}, which died. {_RESUME}"
    Path(os.environ[_FAILURES], f"{time.time_ns()}-{os.getpid()}").write_text(message)


def _die_with(launcher: int) -> None:
    """torchrun gives each rank a session of its own, so a killed launcher would leave it training."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with, args=(int(os.environ[_LAUNCHER]),), daemon=True).start()
    if os.environ["LOCAL_RANK"] == "0":
        show_progress()
    name, *flags = sys.argv[1:]
    sys.exit(guarded(name, "trainboost_cli.commands.train:run", flags, partial(_leave_message, name), command=name))
