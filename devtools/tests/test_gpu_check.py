"""scripts/gpu-check: that it fails when it should, keeps its results, and times one thing at a time."""

import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import warnings
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from trainboost.errors import ConfigurationError, TrainboostError
from trainboost.report import PatchRecord, PluginReport
from trainboost_devtools.gpu_check import hosting, main, plan, table
from trainboost_devtools.gpu_check.profiling import time_waited
from trainboost_devtools.gpu_check.results import Journal, Result
from trainboost_devtools.gpu_check.scheduler import Limits, Scheduler
from trainboost_kit.testing.models import padded_batch, random_examples
from trainboost_kit.testing.parity import assert_parity

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
PACKAGES = ["trainboost_fused_ops", "trainboost_moe", "trainboost_padding_free", "trainboost_peft"]
OLDEST = ["torch==2.11.*", "triton==3.6.*", "transformers==5.17.*", "peft==0.22.*", "accelerate==1.16.*"]

# Takes the real worker's place, with no torch to import, and acts as its checks' names say.
WORKER = """
import os, sys, time, types
from multiprocessing.connection import Connection

sys.modules["torch"] = types.SimpleNamespace()  # which the package imports
from trainboost_devtools.gpu_check.results import Result

pipe = Connection(int(sys.argv[1]))
settings, task = pipe.recv()
ticks = []

def work(seconds):
    for _ in range(round(seconds / 0.05)):
        time.sleep(0.05)
        ticks.append(time.time())

for check in task.checks:
    pipe.send(("start", check.name))
    if check.name.startswith("crash"):
        sys.exit("an illegal address")
    if check.name == "greedy" and not task.runs_alone:
        pipe.send(("result", check.name, Result("NOT RUN", "out of memory")))
        continue
    work(check.arguments.get("seconds", 0))
    if task.takes_turn:
        pipe.send(("ready",))
        pipe.recv()
        start = time.time()
        work(0.4)
    figures = {"ticks": ticks, "turn": (start, time.time()) if task.takes_turn else None}
    pipe.send(("result", check.name, Result("passed", "", figures)))
"""


def settings(folder, device="cuda"):
    return plan.CheckSettings(PACKAGES, device, True, 8, 512, str(folder), None)


def schedule(folder, monkeypatch, tasks, **limits):
    (folder / "stand_in.py").write_text(WORKER)
    monkeypatch.setattr("trainboost_devtools.gpu_check.scheduler._WORKER", "stand_in")
    results, limits = {}, replace(Limits(workers=4, gib=80, seconds=100, timeout=30), **limits)

    def on_result(check, result):
        results[check.name] = result

    Scheduler(settings(folder), limits, folder, lambda task: os.environ, on_result).run(tasks)
    return results


def check(name, **arguments):
    return plan.Check("group", name, "", arguments)


def test_a_crash_or_a_hang_costs_only_its_own_check(tmp_path, monkeypatch):
    tasks = [
        plan.Task([check("before"), check("crash"), check("after")]),
        plan.Task([check("crash of a peer", arm="Liger")]),
        plan.Task([check("hang", seconds=100), check("after the hang")]),
    ]
    results = schedule(tmp_path, monkeypatch, tasks, timeout=5)
    assert {name for name, result in results.items() if result.status == "passed"} == {
        "before",
        "after",
        "after the hang",
    }
    assert str(results["crash"]) == "FAILED: its process died: an illegal address"
    assert results["crash of a peer"].status == "note"
    assert str(results["hang"]) == "FAILED: no result within 5 s"


def test_nothing_else_runs_during_a_turn(tmp_path, monkeypatch):
    tasks = [
        plan.Task([check(name, seconds=seconds)], takes_turn=True)
        for name, seconds in zip("abc", (3, 0, 0), strict=True)
    ]
    results = schedule(tmp_path, monkeypatch, tasks, patience=1)
    assert list(results)[-1] == "a"  # the others didn't wait for it
    for name, result in results.items():
        start, end = result.figures["turn"]
        others = [tick for other in results.keys() - {name} for tick in results[other].figures["ticks"]]
        assert not any(start + 0.1 < tick < end for tick in others)


def test_what_runs_out_of_memory_beside_others_is_tried_again_alone(tmp_path, monkeypatch):
    results = schedule(
        tmp_path, monkeypatch, [plan.Task([check("greedy", seconds=0.1)]), plan.Task([check("other", seconds=1.5)])]
    )
    assert min(results["greedy"].figures["ticks"]) > max(results["other"].figures["ticks"])


def test_the_run_stops_when_its_time_is_up(tmp_path, monkeypatch):
    assert schedule(tmp_path, monkeypatch, [plan.Task([check("slow", seconds=20)])], seconds=1) == {}


def test_the_journal_survives_a_torn_line_and_keeps_runs_apart(tmp_path):
    path = tmp_path / "results.jsonl"
    Journal(path, "one").add("first", Result("passed", "fine"))
    path.write_text(path.read_text() + '{"key": "one", "na')
    Journal(path, "one").add("second", Result("FAILED", "wrong"))
    journal = Journal(path, "one")
    assert (list(journal.results), journal.has_passed("first"), journal.has_passed("second")) == (
        ["first", "second"],
        True,
        False,
    )
    assert not Journal(path, "another").results


def test_an_arm_that_does_other_work_than_stock_is_marked():
    def timed(speed, loss):
        return Result("passed", "", {"tokens_per_second": speed, "loss": loss, "gradient_norm": 2.0, "batch": "padded"})

    arms = {
        "ours": timed(3000, 11.0),
        "ours compiled": timed(3100, 12.001),
        "stock": timed(1000, 12),
        "Liger": timed(2000, 9),
    }
    checks = [plan.Check("steps", plan.step_name("NF4 8B", arm), "", {"arm": arm}) for arm in arms]
    results = table.compared({each.name: arms[each.arguments["arm"]] for each in checks})
    assert [result.status for result in results.values()] == ["FAILED", "passed", "passed", "note"]
    assert "| NF4 8B | stock | 3.00x | 1,000 |" in table.markdown("A GPU", 8, 512, checks, results)


def test_waits_are_told_from_launches():
    launches = [(start, start + 5_000) for start in range(0, 100_000, 10_000)]
    assert time_waited(launches) == 0
    assert time_waited([*launches, (200_000, 1_230_000), (201_000, 1_229_000)]) == 1_000_000  # one inside the other


def test_patterns_pick_checks(capsys):
    assert (
        main(PACKAGES, ["--list", "--only", "steps 8B ours", "check rope", "--skip", "compiled", "graphs", "NF4"]) == 0
    )
    names = [line[8:] for line in capsys.readouterr().out.splitlines()]
    later = [f"time a {job} step, 8B: ours" for job in ("short-row", "MoE")]
    assert names == ["time a LoRA step, 8B: ours", "check rope", *later]


def test_every_check_of_results_comes_before_most_timed_steps():
    groups = [task.checks[0].group for task in plan.tasks(PACKAGES, [], [])]
    assert [group for group, _ in groupby(groups)] == ["models", "steps", "ops", "steps", "timings"]
    assert 2 * groups[: groups.index("ops")].count("steps") < groups.count("steps")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "sees no GPU"),
        (["--dry-run", "--only", "rope", "ropes"], "holds 'ropes'"),
        (["--dry-run", "--rows", "0"], "1 or more"),
        (["--dry-run", "--unsloth", "nowhere"], "no package named unsloth"),
    ],
)
def test_it_refuses(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(PACKAGES, flags)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_dry_run_needs_no_trl_or_datasets_and_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(trl=None, datasets=None)")
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--dry-run", "--output", str(tmp_path), "--json", str(tmp_path / "found.json"), "--only", "check rope"]
    assert main(PACKAGES, [*flags, "--seconds", "0"]) == 1
    assert "NOT RUN" in capsys.readouterr().out
    assert main(PACKAGES, flags) == 0
    assert main(PACKAGES, [*flags, "--seconds", "0"]) == 0
    found = json.loads((tmp_path / "found.json").read_text())
    assert "no GPU" in found["machine"]
    assert found["results"]["check rope"].startswith("error")
    assert main(PACKAGES, [*flags, "--seconds", "0", "--rows", "3"]) == 1


def model_check(folder, **options):
    from trainboost_devtools.gpu_check.whole_models import check_gradients

    return check_gradients(settings(folder), **options)


@pytest.mark.pretend_gpu(triton="off")
def test_the_model_check_fails_without_the_kernels(tmp_path):
    with pytest.raises(ConfigurationError, match="needs Triton"):
        model_check(tmp_path)


@pytest.mark.pretend_gpu
def test_the_model_check_fails_when_flash_attention_returns_zeros(tmp_path, monkeypatch):
    from trainboost_devtools.pretend_gpu import flash, ops

    def zeros(*args, **kwargs):
        out, *others = flash._forward(*args, **kwargs)
        return torch.zeros_like(out), *others

    # As many tokens as on a real GPU: flash attention is no candidate for a very small batch.
    batch = {name: value.cuda() for name, value in padded_batch(random_examples(24, prefix=9)).items()}
    monkeypatch.setattr("trainboost_devtools.gpu_check.whole_models.Variant.batch", lambda variant: batch)
    ops.stand_in("_flash_attention_forward", zeros)
    with pytest.raises(TrainboostError, match="'torch varlen' failed its first-use check"):
        model_check(tmp_path)


@pytest.mark.slow
@pytest.mark.pretend_gpu
def test_the_model_check_passes_and_then_finds_one_gradient_that_is_a_tenth_off(tmp_path, monkeypatch):
    from trainboost_devtools.gpu_check.whole_models import Variant

    def spoilt(variant, sound=Variant.ours):
        model, framework = sound(variant)
        model.get_base_model().model.layers[0].mlp.up_proj.lora_B.default.weight.register_hook(lambda grad: 1.1 * grad)
        return model, framework

    assert (result := model_check(tmp_path)).status == "passed", result
    monkeypatch.setattr(Variant, "ours", spoilt)
    assert str(model_check(tmp_path)).startswith("FAILED: 1 gradients are off")


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("name", ["qwen3.5 LoRA", "qwen3.5 LoRA float32", "llama LoRA long rows", "MoE LoRA long rows"])
def test_the_checks_of_recurrent_layers_and_long_rows_pass(tmp_path, name):
    assert (result := model_check(tmp_path, **planned(name).checks[0].arguments)).status == "passed", result


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    "name", ["llama full", "llama NF4", "llama LoRA float32", "MoE LoRA", "llama dropout", "llama decoding"]
)
def test_the_checks_of_graphs_pass(tmp_path, name):
    assert (result := run_planned(tmp_path, f"{name} graphs")).status == "passed", result


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("name", ["llama LoRA", "llama decoding"])
def test_the_checks_of_graphs_fail_if_nothing_is_replayed(tmp_path, name):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert "not on the default stream" in str(result := run_planned(tmp_path, f"{name} graphs"))
    assert result.status == "FAILED"


def run_planned(folder, name):
    check = planned(name).checks[0]
    return resolve_name(f"trainboost_devtools.gpu_check.{check.function}")(settings(folder), **check.arguments)


def test_a_trainers_step_is_the_bare_loops_on_all_of_its_rows(tmp_path):
    from trainboost_devtools.gpu_check.loops import TrainerLoop
    from trainboost_devtools.gpu_check.workloads import Workload

    workload, calls = Workload(settings(tmp_path, "cpu"), "short-row 0.6B"), []
    loop = TrainerLoop("stock", workload)
    expected = loop.backward(loop.arm.collate(workload.examples()[0], "padded")).item()
    loop.arm.model.register_forward_pre_hook(
        lambda model, args, batch: calls.append(len(batch["input_ids"])), with_kwargs=True
    )
    assert loop.follow(iter([None] * 3), "padded")["loss"] == pytest.approx(expected, rel=1e-3)
    assert calls == [2] * 4 * 3 * len(workload.examples())


def planned(name):
    return next(task for task in plan.tasks(PACKAGES, ["models"], []) if task.checks[0].name == f"check {name}")


def test_a_long_rows_truth_is_stocks_and_runs_no_sdpa(tmp_path, monkeypatch):
    from trainboost_devtools.gpu_check.whole_models import Variant

    variant = Variant(settings(tmp_path, "cpu"), long_rows=True)
    stock = variant.gradients(variant.stock(torch.float32), torch.float32)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert_parity(variant.truth(), stock)


@pytest.mark.slow
def test_a_long_rows_truth_fits_in_the_memory_that_it_is_scheduled_with(tmp_path, monkeypatch):
    from trainboost_devtools.dry_run import dry_run
    from trainboost_devtools.gpu_check.whole_models import Variant

    variant = Variant(replace(settings(tmp_path, "cpu"), small=False), long_rows=True)
    model = variant.stock(torch.float32)
    monkeypatch.setattr(Variant, "stock", lambda *args: model)
    with dry_run() as run:
        run.adopt(model)
        variant.truth()
    assert 0.5 < run.peak_bytes / 2**30 / planned("llama LoRA long rows").gib < 1


@pytest.mark.slow
@pytest.mark.pretend_gpu
def test_the_waits_of_a_warm_step_are_counted(tmp_path):
    from trainboost_devtools.gpu_check.capture import check_waits

    result = check_waits(settings(tmp_path), "llama")
    assert re.match(r"waits in a step: [123] ", str(result)), result


def test_an_idle_patch_a_fallback_a_reference_and_a_warning_are_failures():
    records = [
        PatchRecord("sound", calls=1, backend="triton"),
        PatchRecord("not needed"),
        PatchRecord("idle", patched=["norm"]),
        PatchRecord("partly left", calls=1, left={"norm": "it differs"}),
        PatchRecord("fell back", calls=1, fallbacks=Counter(["a reason"])),
        PatchRecord("slow", calls=1, backend="reference, triton"),
    ]
    framework = SimpleNamespace(report=lambda: {"plugin": PluginReport("", "", {each.name: each for each in records})})
    found = [problem.partition(":")[0] for problem in hosting.slow_paths(framework, ["not needed"])]
    assert found == ["idle", "partly left", "fell back", "slow"]
    with hosting.strictly() as problems:
        warnings.warn_explicit("ours", UserWarning, "/site/trainboost_moe/plugin.py", 1)
        warnings.warn_explicit("another's", UserWarning, "/trainboost/.venv/torch/nn.py", 1)
    assert problems == ["warned: ours"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_bundle_runs_beside_nothing_but_the_oldest_versions(tmp_path):
    python = runpy.run_path(str(SCRIPT.with_name("workspace.py")))["set_up_other"](OLDEST, [])
    bundle, version = tmp_path / "bundle.tar.gz", sysconfig.get_python_version()
    subprocess.run([sys.executable, SCRIPT, "--bundle", bundle, "--python", version], check=True)
    assert bundle.stat().st_size < 60 << 20
    with tarfile.open(bundle) as archive:
        archive.extractall(tmp_path, filter="data")
    assert {"pydantic", "pydantic_core", "bitsandbytes"} < {path.name for path in tmp_path.glob("gpu-check/packages/*")}
    only = ["models llama NF4", "steps LoRA 1B ours", "steps LoRA 1B stock", "time swiglu", "check recurrent"]
    only += ["llama decoding", "llama LoRA long rows", "0.6B ours graphs", "0.6B stock"]
    flags = ["--small", "--timeout", "1500", "--seconds", "3000", "--json", "found.json", "--skip", "compiled"]
    command = [python, "-m", "trainboost_devtools.pretend_gpu", "gpu-check", *flags, "--only", *only]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "gpu-check/packages")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "16 checks held" in done.stdout
    assert "Liger ran" in done.stdout
    machine = json.loads((tmp_path / "found.json").read_text())["machine"]
    assert re.search(r"torch 2\.11\.\S+ triton 3\.6\.\S+ transformers 5\.17\.", machine), machine
