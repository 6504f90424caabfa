"""The command line."""

import argparse
import hashlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from trainboost_devtools.gpu_check import plan, table
from trainboost_devtools.gpu_check.bundle import package_folders, write_bundle
from trainboost_devtools.gpu_check.plan import Check, CheckSettings, Task
from trainboost_devtools.gpu_check.results import Journal, Result
from trainboost_devtools.gpu_check.scheduler import Limits, Scheduler
from trainboost_kit.host.files import write_atomic

_VERSIONS = ("torch", "triton", "transformers", "peft", "bitsandbytes", "liger-kernel", "flash-attn", "unsloth")
_CHECKPOINTS_GIB = 45
_WORKER_RAM_GIB = 3


def main(packages: Sequence[str], argv: Sequence[str] | None = None) -> int:
    """`packages` names the plugins' import packages."""
    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.bundle:
        return write_bundle(flags.bundle, packages, flags.python)
    if not flags.dry_run and not flags.list and not torch.cuda.is_available():
        parser.exit(2, "gpu-check: torch sees no GPU. Add --dry-run to rehearse on the CPU.\n")
    if flags.unsloth and not (flags.unsloth / "unsloth").is_dir():
        parser.error(f"{flags.unsloth} holds no package named unsloth")
    tasks = list(plan.tasks(packages, flags.only, flags.skip))
    checks = [check for task in tasks for check in task.checks]
    for pattern in flags.only or [""]:
        if not any(check.matches([pattern]) for check in checks):
            parser.error(f"no check's name holds '{pattern}', apart from skipped ones. See --list")
    if flags.list:
        print("\n".join(f"{check.group:8}{check.name}" for check in checks))
        return 0

    machine = _machine(flags)
    print(machine, flush=True)
    (flags.output / "logs").mkdir(parents=True, exist_ok=True)
    journal = Journal(flags.output / "results.jsonl", _key(packages, machine, flags))
    _run(packages, flags, tasks, journal)

    missing = Result("NOT RUN", "out of time; run the same command again to go on")
    results = table.compared({check.name: journal.results.get(check.name, missing) for check in checks})
    report = table.markdown(machine, flags.rows, flags.length, checks, results)
    write_atomic(flags.output / "report.md", report)
    print(f"\n{report}")
    if flags.json:
        texts = {name: str(result) for name, result in results.items()}
        figures = {name: result.figures for name, result in results.items() if result.figures}
        write_atomic(flags.json, json.dumps({"machine": machine, "results": texts, "figures": figures}, indent=2))
    return int(any(result.status in ("FAILED", "NOT RUN") for result in results.values()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpu-check", description="Check and time trainboost on this machine's GPU.")
    add, patterns = parser.add_argument, {"nargs": "+", "action": "extend", "metavar": "TEXT"}
    add("--only", **patterns, default=[], help="run the checks that hold every word of one TEXT")  # type: ignore[arg-type]
    add("--skip", **patterns, default=[], help="leave such checks out")  # type: ignore[arg-type]
    add("--list", action="store_true", help="print the checks' groups and names")
    add("--seconds", type=float, default=900, help="stop after about this long (default: 900)")
    add("--timeout", type=float, default=300, help="the most seconds for one check (default: 300)")
    add("--workers", type=_positive, help="processes that compile at once (default: one for each core)")
    add("--rows", type=_positive, default=8, help="rows in a timed batch (default: 8)")
    add("--length", type=_positive, default=512, help="their mean length in tokens (default: 512)")
    add("--profile", action="store_true", help="save each timed step's top kernels and host functions")
    add("--unsloth", type=Path, metavar="FOLDER", help="packages that only the Unsloth arm sees")
    add("--output", type=Path, default=Path("outputs/gpu-check"), metavar="FOLDER", help="(default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--small", action="store_true", help="use tiny shapes; their timings mean nothing")
    add("--dry-run", action="store_true", help="rehearse on a CPU, with tiny shapes")
    add("--bundle", type=Path, metavar="FILE", help="write an archive that runs on an offline machine, and stop")
    add("--python", default="3.12", metavar="VERSION", help="that machine's Python (default: %(default)s)")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _run(packages: Sequence[str], flags: Any, tasks: Sequence[Task], journal: Journal) -> None:
    start = time.monotonic()

    def on_result(check: Check, result: Result) -> None:
        journal.add(check.name, result)
        print(f"{time.monotonic() - start:4.0f} s  {check.name:40} {result}", flush=True)

    def is_due(check: Check) -> bool:
        if journal.has_passed(check.name):
            print(f"  kept  {check.name:40} {journal.results[check.name]}", flush=True)
            return False
        journal.results.pop(check.name, None)
        if absent := _absent_package(check, flags):
            on_result(check, Result("note" if check.is_peer else "NOT RUN", f"{absent} is not installed"))
        return not absent

    due = [replace(task, checks=checks) for task in tasks if (checks := list(filter(is_due, task.checks)))]
    gib = 80 if flags.dry_run else torch.cuda.get_device_properties(0).total_memory / 2**30
    cores, ram = len(os.sched_getaffinity(0)), psutil.virtual_memory().available >> 30
    limits = Limits(flags.workers or max(1, min(cores, ram // _WORKER_RAM_GIB // 2)), gib, flags.seconds, flags.timeout)
    fits_in_ram = (
        Path("/dev/shm").is_dir() and min(ram // 2, shutil.disk_usage("/dev/shm").free >> 30) > _CHECKPOINTS_GIB
    )
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers and checkpoints go too
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir="/dev/shm" if fits_in_ram else None) as folder:
            output, small = flags.output.resolve(), flags.small or flags.dry_run
            profiles = str(output / "profiles") if flags.profile else None
            device = "cpu" if flags.dry_run else "cuda"
            settings = CheckSettings(packages, device, small, flags.rows, flags.length, folder, profiles)
            Scheduler(settings, limits, output / "logs", partial(_environment, flags, folder), on_result).run(due)
    finally:
        signal.signal(signal.SIGTERM, before)


def _absent_package(check: Check, flags: Any) -> str | None:
    needs = {"Liger": "liger_kernel", "NF4": "bitsandbytes", **({} if flags.unsloth else {"Unsloth": "unsloth"})}
    return next((package for word, package in needs.items() if word in check.name and not find_spec(package)), None)


def _environment(flags: Any, scratch: str, task: Task) -> dict[str, str]:
    paths = [str(Path(path).resolve()) for path in sys.path]
    variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}
    variables |= dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS"), "1")
    if flags.unsloth and task.checks[0].arguments.get("arm") == "Unsloth":
        paths.insert(0, str(flags.unsloth.resolve()))
    if not Path(cache_from_source(torch.__file__)).exists():  # or each worker would compile all of its imports
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        variables.setdefault("PYTHONPYCACHEPREFIX", scratch)
    variables["CUDA_VISIBLE_DEVICES"] = variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # a Trainer takes all
    if flags.dry_run:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "UNSLOTH_ALLOW_CPU": "1"}
    return variables | {"PYTHONPATH": os.pathsep.join(paths)}


def _machine(flags: Any) -> str:
    path, versions = [*([str(flags.unsloth)] if flags.unsloth else []), *sys.path], []
    for name in _VERSIONS:
        versions += [f"{name} {found.version}" for found in metadata.distributions(name=name, path=path)][:1]
    device = "Dry run under Triton's interpreter, with no GPU"
    if not flags.dry_run:
        device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}{', tiny shapes' if flags.small else ''}"
    return f"{device}; {len(os.sched_getaffinity(0))} cores; {', '.join(versions)}"


def _key(packages: Sequence[str], machine: str, flags: Any) -> str:
    """Results are kept only for the same code, GPU and batches."""
    gpu = None if flags.dry_run else getattr(torch.cuda.get_device_properties(0), "uuid", None)
    digest = hashlib.sha256(f"{machine} {gpu} {flags.rows} {flags.length} {flags.profile}".encode())
    for folder in package_folders(packages):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
