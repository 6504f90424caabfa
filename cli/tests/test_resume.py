"""A resume has every part of its state and the same job, or says what differs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

RESUME = ("run", "--resume_from_checkpoint")


def adapter(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def test_another_job_is_refused_with_what_differs(train, trained, data):
    trained("run", "--max_steps", 2)
    Path("reversed.jsonl").write_text("".join(reversed(data.read_text().splitlines(keepends=True))))
    differences = {
        "the fingerprint of the data's tokens": ["--data", "reversed.jsonl"],
        "--packing was False": ["--packing"],
        "--seed was 42": ["--seed", 1],
        "--lr_scheduler_type was linear": ["--lr_scheduler_type", "cosine", "--overwrite"],
        "--lora_alpha gave 32": ["--lora_alpha", 8, "--overwrite"],
        "--lora_target_modules gave q_proj v_proj": ["--lora_target_modules", "q_proj"],
    }
    for message, flags in differences.items():
        status, _, error = train(*RESUME, *flags)
        assert (status, message in error) == (2, True), error
    assert "--seed was 42, and now it is 1" in train(*RESUME, "--seed", 1, "--overwrite")[1]


def test_optimizer_flags_take_effect_and_absent_ones_keep_their_values(cli, job, during_step):
    flags = [*job, "--use_peft", "--lr_scheduler_type", "constant", "--logging_steps", 1, "--output", *RESUME[:1]]
    cli("train", *flags, "--max_steps", 1, "--learning_rate", 0.01, "--adam_beta1", 0.5)
    seen = []
    for step, more in ((2, ["--adam_beta2", 0.7]), (3, ["--learning_rate", 2e-5])):  # that rate is the default
        during_step(step, lambda trainer: seen.append(dict(trainer.optimizer.param_groups[0])))
        out = cli("train", *flags, *RESUME[1:], "--max_steps", step, *more)[1]
    assert [(group["lr"], group["betas"]) for group in seen] == [(0.01, (0.5, 0.7)), (2e-5, (0.5, 0.7))]
    assert "--learning_rate was 0.01, and is now 2e-05" in out
    logged = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
    assert [each["learning_rate"] for each in logged if "loss" in each] == [0.01, 0.01, 2e-5]


def test_a_missing_or_damaged_part_is_named(train, trained):
    trained("run", "--max_steps", 2)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "adapter_model.safetensors"):
        path = Path("run/checkpoint-2", name)
        whole = path.read_bytes()
        path.write_bytes(whole[:-100])
        assert f"{path} is truncated or damaged" in train(*RESUME)[2]
        path.unlink()
        assert f"lacks {name}" in train(*RESUME)[2]
        path.write_bytes(whole)


@pytest.mark.parametrize("step", [1, 3, 4], ids=["within the first pass", "within the second", "at its end"])
def test_a_stream_resumes_where_it_was(train, trained, step):
    flags = ["--dataset_streaming", "--gradient_accumulation_steps", 3, "--save_steps", 1]
    trained("unbroken", *flags)
    shutil.copytree(f"unbroken/checkpoint-{step}", f"run/checkpoint-{step}")
    status, _, error = train(*RESUME, *flags)
    if step > 1 and not hasattr(Trainer, "get_resumed_dataloader"):
        assert "pip install -U transformers" in error
        return
    assert status == 0, error
    torch.testing.assert_close(adapter("run"), adapter("unbroken"), rtol=0, atol=0)


def test_a_changed_job_with_no_step_left_is_refused(train, trained):
    trained("run", "--max_steps", 2)
    assert "so none is left" in train(*RESUME, "--max_steps", 2, "--seed", 1, "--overwrite")[2]
    assert "so none is left" in train(*RESUME, "--max_steps", 1)[2]
    assert "no step was taken" in train(*RESUME, "--max_steps", 2)[1]


def test_a_new_saving_interval_takes_effect(train):
    train("run", "--max_steps", 2, "--save_steps", 2)
    train(*RESUME, "--max_steps", 4, "--save_steps", 1)
    assert Path("run/checkpoint-3").exists()
