"""`trainboost bench`: races each contender in a process of its own, in interleaved rounds."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.job.flags import job_parser, read_flags
from trainboost_cli.methods import load_method
from trainboost_cli.run import launch
from trainboost_kit.host.commands import Parser, importing, split_flags
from trainboost_kit.host.progress import phase

_STOCK = "--accel none"
CONTENDERS = {
    "stock-defaults": f"{_STOCK} --activation_checkpointing true --padding_free false",
    "stock-padding-free": f"{_STOCK} --activation_checkpointing true --padding_free true",
    "stock-no-checkpointing": f"{_STOCK} --activation_checkpointing false --padding_free false",
    "stock-no-checkpointing-padding-free": f"{_STOCK} --activation_checkpointing false --padding_free true",
    "trainboost": "--activation_checkpointing true",
    "trainboost-no-checkpointing": "--activation_checkpointing false",
}


def contenders_for(method: str) -> dict[str, str]:
    if load_method(method).is_supervised:
        return CONTENDERS
    plain = {name: flags for name, flags in CONTENDERS.items() if "--padding_free true" not in flags}
    return {name: flags.removesuffix(" --padding_free false") for name, flags in plain.items()}


def bench_parser() -> Parser:
    parser = job_parser("bench", "Race stock TRL and trainboost on the same batches. Run it on an idle machine.")
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="timed steps in each run (default: 6)")
    add("--untimed", type=int, metavar="N", help="warm-up steps before those; --torch_compile needs 3 (default: 1)")
    add("--rounds", type=int, metavar="N", help="runs of each contender (default: 3)")
    add("--only", nargs="*", choices=CONTENDERS, metavar="NAME", help=f"race only these of: {', '.join(CONTENDERS)}")
    add("--also", action="append", metavar="NAME=FLAGS", help="race these extra flags too; may be repeated")
    add("--json", action="store_true", help="print JSON instead of a table")
    return parser


def split_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Take the race's own settings out of the job's."""
    launch.drop_settings(settings)
    defaults: dict[str, Any] = {"steps": 6, "untimed": 1, "rounds": 3, "only": None, "also": [], "json": False}
    return {name: settings.pop(name, default) for name, default in defaults.items()}


def run(argv: list[str]) -> int:
    parser = bench_parser()
    settings, trl_flags = read_flags(parser, argv)
    race = split_settings(settings)
    if min(race["steps"], race["untimed"], race["rounds"]) < 1:
        parser.error("--steps, --untimed and --rounds must be at least 1")
    if not all("=" in extra for extra in race["also"]):
        parser.error("--also takes NAME=FLAGS, such as 'compiled=--accel none --torch_compile'")
    if race["only"] == [] and not race["also"]:
        parser.error("Nothing is left to race. Name a contender in --only or --also")

    with importing():
        from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
        from trainboost_cli.job.loading import for_one_process, gather_inputs

    offered = contenders_for(settings["method"])
    for name in set(race["only"] or ()) - offered.keys():
        parser.error(f"TRL has padding_free only for sft, so {name} can't run. Drop it from --only")
    contenders = {name: offered[name] for name in (offered if race["only"] is None else race["only"])}
    contenders |= dict(each.split("=", 1) for each in race["also"])
    # Mistakes fail here, and not once in every process.
    job = make_job(for_one_process(read_values(settings, trl_flags)), **LEAVE_NO_TRACE)
    gather_inputs(job)
    runs = _race(argv, contenders, race["rounds"])
    results = summarise(runs, contenders)
    print(json.dumps(results, indent=2) if race["json"] else table(results))
    return 0


def _race(argv: list[str], contenders: Mapping[str, str], rounds: int) -> dict[str, list[dict[str, Any]]]:
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for number in range(rounds):
        # Alternate the order, so that drift in the machine's speed favours no contender.
        for name in reversed(list(contenders)) if number % 2 else contenders:
            if not any("error" in earlier for earlier in runs[name]):
                with phase(f"Running {name}"):
                    result = _run_once(_overridden(argv, shlex.split(contenders[name])))
                runs[name].append(result)
                outcome = result.get("error") or f"{result['tokens'] / result['seconds']:,.1f} tokens/s"
                print(f"Round {number + 1} of {rounds}, {name}: {outcome}", file=sys.stderr, flush=True)
    return runs


def _overridden(argv: list[str], extra: list[str]) -> list[str]:
    replaced = {flag for flag, *_ in split_flags(extra)}
    return [*(word for words in split_flags(argv) if words[0] not in replaced for word in words), *extra]


def _run_once(argv: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [sys.executable, "-m", "trainboost_cli.commands.bench_worker", str(result), *argv]
        environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}  # its requests would land in the timings
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
        if result.exists():
            return json.loads(result.read_text())
    if done.returncode < 0:
        return {"error": f"killed by signal {-done.returncode}, perhaps for lack of memory"}
    message = done.stderr.rpartition("trainboost bench: error: ")[2].strip() or f"exit status {done.returncode}"
    return {"error": message.splitlines()[0]}


def summarise(runs: Mapping[str, list[dict[str, Any]]], contenders: Mapping[str, str]) -> dict[str, Any]:
    finished = {name: each for name, each in runs.items() if "error" not in each[-1]}
    if not finished:
        raise ConfigurationError(f"No contender finished: {next(iter(runs.values()))[-1]['error']}")
    ceilings: dict[str, float] = {}
    for run in (run for each in finished.values() for run in each):
        ceilings[run["precision"]] = max(run["ceiling_flops"], ceilings.get(run["precision"], 0))
    rows: dict[str, dict[str, Any]] = {name: {"flags": contenders[name]} for name in runs}
    for name, each in runs.items():
        if name not in finished:
            rows[name]["error"] = each[-1]["error"]
            continue
        speeds, ceiling = [run["tokens"] / run["seconds"] for run in each], ceilings[each[0]["precision"]]
        rows[name] |= {
            "tokens_per_second": statistics.median(speeds),
            "each_round": speeds,
            "peak_bytes": max(run["peak_bytes"] for run in each),
            "seconds_per_step": statistics.median(run["seconds"] / run["steps"] for run in each),
            "share_of_ceiling": statistics.median(run["flops"] / run["seconds"] for run in each) / ceiling or None,
            **{key: each[0][key] for key in ("precision", "tokens", "loss", "is_stock", "report")},
        }
    stock = [name for name in finished if rows[name]["is_stock"]]
    best = max(stock, key=lambda name: rows[name]["tokens_per_second"], default=None)
    for name in finished:
        rows[name]["speedup"] = best and rows[name]["tokens_per_second"] / rows[best]["tokens_per_second"]
    first = next(iter(finished.values()))[0]
    facts = {key: first.get(key) for key in ("machine", "completion_length", "repeats_pictures")}
    facts |= {"ceiling_flops": max(ceilings.values()), "ceilings": ceilings}
    return {**facts, "best_stock": best, "contenders": rows}


def table(results: Mapping[str, Any]) -> str:
    rows = [["contender", "precision", "tokens/s", "range", "vs best stock", "peak memory", "of ceiling", "loss"]]
    failures = []
    for name, row in results["contenders"].items():
        if "error" in row:
            failures.append(f"{name} failed: {row['error']}")
            continue
        speeds = row["each_round"]
        rows.append(
            [
                name,
                row["precision"],
                f"{row['tokens_per_second']:,.1f}",
                f"{min(speeds):,.1f}-{max(speeds):,.1f}",
                f"{row['speedup']:.2f}x" if row["speedup"] else "-",
                f"{row['peak_bytes'] / 1e9:.2f} GB",
                f"{row['share_of_ceiling']:.0%}" if row["share_of_ceiling"] else "-",
                f"{row['loss']:.4f}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    ceilings = ", ".join(f"{flops / 1e9:,.0f} GFLOP/s in {name}" for name, flops in results["ceilings"].items())
    notes = f"{results['machine']}. Matrix-product ceiling: {ceilings}."
    if length := results.get("completion_length"):
        notes += f" Every completion has {length} tokens."
    if results.get("repeats_pictures"):
        notes += " The steps pass one epoch, after which trainboost reuses a frozen tower's features."
        notes += " To time a first epoch, lower --steps."
    return "\n".join([*lines, *failures, "", f"{notes} Best stock: {results['best_stock'] or 'not raced'}."])
