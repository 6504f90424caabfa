"""Every layout on simulated GPUs, whose collectives keep NCCL's rules."""

import pytest
import torch
from safetensors.torch import load_file

from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
LAYOUTS = ["ddp", "fsdp", "tensor_parallel", "pipeline_parallel", "experts"]


def make_job(folder, layout, adapter, more=None):
    tiny_model("mixtral" if "experts" in layout else "llama").save_pretrained(folder / "model")
    sections = {**KERNELS, "distributed": {name: {} for name in layout.split("+") if name != "experts"}}
    sections |= {"moe": {"megablocks": {"ep_degree": 2}}} if "experts" in layout else {}
    job = TinyJob(folder / "model", folder / "ours", {"training": sections, **(more or {})}, adapter)
    return job.but(use_cpu=False)


def backends(outcome):
    return {name: each.backend for plugin in outcome.report.values() for name, each in plugin.patches.items()}


@pytest.mark.pretend_gpu(gpus=4, triton="off")
@pytest.mark.parametrize(
    ("layout", "adaptation"),
    [
        ("fsdp", "attention LoRA"),
        *(
            pytest.param(layout, adaptation, marks=pytest.mark.slow)
            for layout in [*LAYOUTS, "fsdp+tensor_parallel", "fsdp+experts", "tensor_parallel+pipeline_parallel"]
            for adaptation in ("full", "expert LoRA" if "experts" in layout else "attention LoRA")
            if (layout, adaptation) != ("fsdp", "attention LoRA")
        ),
    ],
)
def test_a_layout_learns_what_one_process_learns(tmp_path, layout, adaptation):
    job = make_job(tmp_path, layout, ADAPTATIONS[adaptation])
    for outcome in assert_like_one_process(job, 4 if "+" in layout else 2):
        assert "nccl" in backends(outcome).values()


@pytest.mark.pretend_gpu(gpus=2, triton="off")
def test_the_first_sharded_step_under_autocast_trains_every_weight(tmp_path):
    job = make_job(tmp_path, "fsdp", lambda: None).but(bf16=True, max_steps=1, gradient_accumulation_steps=1)
    on_ranks(2, job.run)
    start = load_file(job.model / "model.safetensors")
    assert not [name for name, each in job.saved().items() if torch.equal(each, start[name])]


@pytest.mark.slow
@pytest.mark.pretend_gpu(gpus=2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_each_rank_runs_the_kernels_on_its_own_gpu(tmp_path, layout):
    job = make_job(tmp_path, layout, lora_config, {"peft": {"quantization": {"bitsandbytes": {}}}})
    for outcome in assert_like_one_process(
        job.but(max_steps=1, gradient_accumulation_steps=1, per_device_train_batch_size=1), 2
    ):
        assert {backends(outcome)[name] for name in ("rms_norm", "lm_head", "quantized_linear")} == {"triton"}


@pytest.mark.slow
@pytest.mark.pretend_gpu(gpus=2, triton="off")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, layout):
    job = make_job(tmp_path, layout, lambda: None).but(optim="adamw_torch", save_strategy="steps", save_steps=1)
    on_ranks(2, job.but(eval_strategy="steps", eval_steps=1, bf16=True).run)
    unbroken = {name: each.clone() for name, each in job.saved().items()}
    on_ranks(2, lambda: job.but(bf16=True).run(str(job.output / "checkpoint-1")))
    torch.testing.assert_close(job.saved(), unbroken, rtol=0, atol=0)
