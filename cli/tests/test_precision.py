"""bfloat16 on the CPUs that are faster in it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trainboost_cli.job import arguments as jobs


@pytest.fixture
def cpu_has_bfloat16(monkeypatch):
    monkeypatch.delenv("TRAINBOOST_CPU_DTYPE")
    return lambda answer: monkeypatch.setattr("trainboost_kit.kernels.cpu.has_bfloat16", lambda: answer)


@pytest.fixture
def train(cli, job):
    def run(output, *flags):
        status, printed, errors = cli("train", *job, "--use_peft", "--max_steps", 4, "--output", output, *flags)
        assert status == 0, errors
        return printed

    return run


@pytest.mark.parametrize(
    ("has_it", "flags", "expected"),
    [
        (False, "--use_peft", ("float32", False, False)),
        (True, "", ("float32", True, False)),
        (True, "--use_peft", ("bfloat16", True, False)),
        (True, "--use_peft --dtype float32", ("float32", False, False)),
        (True, "--use_peft --dtype float32 --bf16", ("float32", True, False)),
        (True, "--use_peft --bf16 false", ("float32", False, False)),
        (True, "--use_peft --dtype float16", ("float16", False, False)),
        (True, "--use_peft --fp16", ("float32", False, True)),
    ],
)
def test_the_default_follows_the_cpu(cpu_has_bfloat16, has_it, flags, expected):
    cpu_has_bfloat16(has_it)
    chosen = jobs._device_settings(jobs.read_values({}, flags.split()))
    assert (chosen["dtype"], chosen["bf16"], chosen["fp16"]) == expected


def test_a_mistyped_default_is_refused(cli, job, monkeypatch):
    monkeypatch.setenv("TRAINBOOST_CPU_DTYPE", "bf16")
    assert "float32 or bfloat16" in cli("train", *job, "--output", "run")[2]


@pytest.mark.parametrize("has_it", [False, True])
def test_a_resume_on_another_cpu_keeps_its_precision(train, cpu_has_bfloat16, has_it):
    cpu_has_bfloat16(has_it)
    assert ("add --dtype float32" in train("first", "--save_steps", 2)) == has_it
    cpu_has_bfloat16(not has_it)
    printed = train("second", "--resume_from_checkpoint", "first/checkpoint-2")
    assert ("in bfloat16 under bf16 autocast on" if has_it else "in float32 on") in printed
    adapters = [load_file(f"{run}/adapter_model.safetensors") for run in ("first", "second")]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_a_checkpoint_without_a_precision_resumes_in_float32_unless_told(train, cpu_has_bfloat16):
    cpu_has_bfloat16(True)
    train("first", "--save_steps", 2, "--dtype", "float32")
    resume = "--resume_from_checkpoint", "first/checkpoint-2"
    assert "in bfloat16" in train("asked", *resume, "--dtype", "bfloat16")
    record = Path("first/checkpoint-2/trainboost_job.json")
    facts = json.loads(record.read_text())
    del facts["the precision on a CPU"]
    record.write_text(json.dumps(facts))
    assert "in float32 on" in train("second", *resume)
