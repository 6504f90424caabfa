"""The other plugins under each layout, and the command on several ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from trainboost import AccelerationFramework
from trainboost_cli.main import main
from trainboost_cli.run import launch
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model, tiny_tokenizer

slow = partial(pytest.param, marks=pytest.mark.slow)
KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
QUANTIZATIONS = {"gptq": {"auto_gptq": {"from_quantized": False, "group_size": 16}}, "nf4": {"bitsandbytes": {}}}


def sections(layout):
    distributed = {"distributed": {name: {} for name in layout.split("+") if name != "experts"}}
    return {**KERNELS, **distributed, **({"moe": {"megablocks": {"ep_degree": 2}}} if "experts" in layout else {})}


@pytest.mark.parametrize(
    ("layout", "adaptation", "ranks", "checkpointing"),
    [
        ("fsdp", "lora", 2, False),
        ("tensor_parallel", "lora", 2, True),
        ("pipeline_parallel", "lora", 2, False),
        ("experts", "expert LoRA", 2, False),
        slow("ddp", "lora", 2, False),
        *(
            slow(layout, "full", 2, checkpointing)
            for layout in ("ddp", "fsdp", "tensor_parallel", "pipeline_parallel", "experts")
            for checkpointing in (False, True)
        ),
        slow("fsdp+tensor_parallel", "lora", 4, True),
        slow("fsdp+experts", "expert LoRA", 4, True),
        slow("tensor_parallel+pipeline_parallel", "lora", 4, False),
    ],
)
@pytest.mark.slow_where(layout="pipeline_parallel")
@pytest.mark.slow_where(layout="experts")
def test_fused_ops_and_unpadding_run_under_every_layout(tmp_path, layout, adaptation, ranks, checkpointing):
    """Fusion must not bypass the hooks that gather sharded weights."""
    tiny_model("mixtral" if "experts" in layout else "llama").save_pretrained(tmp_path / "model")
    adapter = {**ADAPTATIONS, "lora": lora_config}[adaptation]
    job = TinyJob(tmp_path / "model", tmp_path / "ours", {"training": sections(layout)}, adapter)
    last = assert_like_one_process(job.but(activation_checkpointing=checkpointing), ranks)[-1]
    expected = {"rms_norm", "rope", "unpadding", "vocabulary" if "tensor" in layout else "lm_head"}
    expected |= {"experts"} if "experts" in layout else {"gated_mlp"}
    expected |= {"lora": {"lora"}, "expert LoRA": {"lora", "expert_lora"}, "full": set()}[adaptation]
    assert expected <= {name for name, calls in last.calls().items() if calls}
    fell_back = {name for plugin in last.report.values() for name, each in plugin.patches.items() if each.fallbacks}
    assert fell_back == ({"merging"} if "tensor" in layout or "pipeline" in layout else set())


@pytest.mark.parametrize(
    ("quantization", "layout"), [("gptq", "fsdp"), ("nf4", "fsdp"), slow("gptq", "ddp"), slow("nf4", "ddp")]
)
@pytest.mark.one_each
def test_quantised_weights_under_data_parallelism(tmp_path, quantization, layout):
    tiny_model().save_pretrained(tmp_path / "model")
    plugins = {"training": sections(layout), "peft": {"quantization": QUANTIZATIONS[quantization]}}
    outcomes = assert_like_one_process(TinyJob(tmp_path / "model", tmp_path / "ours", plugins, lora_config), 2)
    assert all(each.calls()["quantized_linear"] and each.calls()["lora"] for each in outcomes)
    assert (tmp_path / "ours/trainboost_base.json").exists()


def test_quantised_weights_stay_on_the_host_until_they_are_sharded(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    plugins = {"training": sections("fsdp"), "peft": {"quantization": QUANTIZATIONS["nf4"]}}
    framework = AccelerationFramework({"plugins": plugins})
    model, _ = framework.augmentation(framework.model_loader(tmp_path), None, (lora_config(),))
    assert all(each.is_cpu for each in model.to("meta").parameters())  # as the trainer would move it to a GPU


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "tensor_parallel", "pipeline_parallel"])
def test_multipack_learns_the_same_under_every_layout(tmp_path, layout):
    tiny_model().save_pretrained(tmp_path / "model")
    logs = []
    for name in ("ddp", layout):
        plugins = {"training": {**sections(name), "dataloader": {"multipack": {}}}}
        outcome = on_ranks(2, TinyJob(tmp_path / "model", tmp_path / name, plugins).run)[0]
        logs.append([[each["loss"], each["grad_norm"]] for each in outcome.logs[:2]])
    torch.testing.assert_close(*logs, rtol=1e-4, atol=0)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Starts `trainboost train`. What is still running at the end is killed."""
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = [{"prompt": f"{n} + {n}?", "completion": f" {2 * n}"} for n in range(0, 960, 20)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "fsdp.yaml").write_text(json.dumps({"plugins": {"training": sections("fsdp")}}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    started = []

    def start(flags, program=("-m", "trainboost_cli")):
        job = "train --model model --data sums.jsonl --per_device_train_batch_size 2 --logging_steps 1"
        command = [sys.executable, *program, *job.split(), *flags.split()]
        started.append(psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for process in filter(lambda each: each.poll() is None, started):
        for each in (*process.children(recursive=True), process):
            each.kill()


def finish(process, status=0):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


@pytest.mark.slow
def test_the_command_starts_its_ranks(train, tmp_path):
    output = finish(train("--nproc 2 --output run --max_steps 2 --use_peft"))
    assert output.count("tokens/s on 2 ranks together") == 1
    assert "buckets: 1 module, ran" in output
    assert (tmp_path / "run/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_the_restart_finishes_as_an_unbroken_run(train, tmp_path):
    flags = "--nproc 2 --accel fsdp.yaml --max_steps 40 --save_steps 4 --output"
    finish(train(f"{flags} unbroken"))
    job = train(f"{flags} broken")
    while not (tmp_path / "broken/checkpoint-4").exists() and job.poll() is None:
        time.sleep(0.01)
    os.kill(next(each.pid for each in job.children() if each.environ().get("RANK") == "1"), signal.SIGKILL)
    assert "Rank 1 was killed by SIGKILL" in finish(job, 2)
    assert not (tmp_path / "broken/checkpoint-40").exists()
    finish(train(f"{flags} broken --resume_from_checkpoint true"))
    ends = (load_file(tmp_path / name / "model.safetensors") for name in ("broken", "unbroken"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


LAST_TO_LEAVE = """
import runpy, time
from torch.distributed.elastic.utils import store

def check_in_slowly(*, check_in=store._barrier_nonblocking, **barrier):
    time.sleep(2)
    key = check_in(**barrier)
    time.sleep(0.5)
    return key

store._barrier_nonblocking = check_in_slowly
runpy.run_module("trainboost_cli", run_name="__main__")
"""


@pytest.mark.slow
def test_two_nodes_on_one_machine(train):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--nnodes 2 --master_addr 127.0.0.1 --master_port {port} --accel fsdp.yaml --max_steps 3 --output run"
    first, second = train(f"{flags} --node_rank 0"), train(f"{flags} --node_rank 1", ("-c", LAST_TO_LEAVE))
    assert "on 2 ranks together" in finish(first)
    finish(second)


@pytest.mark.slow
def test_a_master_port_that_is_taken(train):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--nnodes 2 --node_rank 0 --master_addr 127.0.0.1 --master_port {taken.getsockname()[1]}"
        assert "give a free --master_port" in finish(train(flags), 2)


@pytest.mark.slow
def test_a_mistake_is_reported_once(train):
    output = finish(train("--nproc 2 --accel fsdp.yaml --optim adafactor"), 2)
    assert output.count("error: 'fsdp' doesn't work with optim=adafactor") == 1


@pytest.mark.parametrize(
    ("message", "told"),
    [("the disk is full", "disk"), ("Rank 1 lost another rank", "SIGKILL"), ("ended by SIGTERM", "SIGKILL")],
)
def test_a_ranks_own_error_is_told_though_the_others_had_to_be_killed(tmp_path, message, told):
    (tmp_path / "1").write_text(message)
    failures = {0: SimpleNamespace(exitcode=-9), 1: SimpleNamespace(exitcode=2)}
    assert told in launch._first_failure(failures, tmp_path, "train")


@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_which_save(train, tmp_path):
    job = train("--nproc 2 --max_steps 4000 --save_steps 3000 --output run")
    next(line for line in job.stdout if "tokens/s" in line)
    job.send_signal(signal.SIGINT)
    assert "is whole: add --resume_from_checkpoint" in finish(job, 130)
    assert list(tmp_path.glob("run/checkpoint-*/distributed.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--nproc 0", "at least 1"), ("--nnodes 2", "--master_addr"), ("--nproc 2 --node_rank 1", "from 0 to 0")],
)
def test_launch_flags_that_cant_work(capsys, flags, message):
    assert main(["train", "--model", "any", "--data", "any", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_ranks_end_with_a_killed_launcher(train):
    job = train("--nproc 2 --max_steps 40000 --output run")
    next(line for line in job.stdout if "tokens/s" in line)
    ranks = job.children()
    job.kill()
    assert len(ranks) == 2
    deadline = time.monotonic() + 10
    while (
        alive := [each for each in ranks if each.is_running() and each.status() != "zombie"]
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    for each in alive:
        each.kill()
    assert not alive
