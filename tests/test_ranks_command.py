"""The command on two ranks gives one process's figures, with no warning."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import get_peft_model

from trainboost_cli.main import main
from trainboost_devtools.ranks import on_ranks
from trainboost_distributed.patches.replicas import may_skip_parameters
from trainboost_kit.testing.models import lora_config, tiny_model

JOB = "train --model llama --data sums.jsonl --use_peft --max_steps 1 --per_device_train_batch_size 2"


def in_a_rank(line):
    torch.distributed.destroy_process_group = lambda group: None  # `on_ranks` still needs the group
    warnings.filterwarnings("error", ".*view tensor")
    return main(line.split())


def on_two_ranks(line, capfd, section):
    Path("accel.yaml").write_text(f"plugins: {{training: {{fused_ops_and_kernels: , distributed: {{{section}: }}}}}}")
    AcceleratorState._reset_state(reset_partial_state=True)
    statuses, printed = on_ranks(2, lambda: in_a_rank(f"{line} --accel accel.yaml")), "".join(capfd.readouterr())
    assert statuses == [0, 0], printed
    return printed


@pytest.mark.parametrize(("section", "batch"), [("ddp", 8), ("fsdp", 2)])
def test_each_held_out_row_counts_once(command, capfd, section, batch):
    Path("held.jsonl").write_text("".join(Path("sums.jsonl").read_text().splitlines(keepends=True)[:7]))
    job = f"{JOB} --eval_data held.jsonl --per_device_eval_batch_size {batch}"
    alone, together = command(f"{job} --output one"), on_two_ranks(f"{job} --output two", capfd, section)
    assert re.search(r"held-out loss: \S+", together)[0] == re.search(r"held-out loss: \S+", alone)[0]
    assert "find_unused_parameters" not in together
    assert "from those recorded" in command("merge --model two --output merged")


@pytest.mark.slow
def test_a_checkpoint_in_parts_says_how_to_resume_it(command, capfd):
    command(f"{JOB} --output one")
    on_two_ranks(f"{JOB} --output run", capfd, "pipeline_parallel")
    resume = f"{JOB} --output run --resume_from_checkpoint --max_steps 2 --gradient_accumulation_steps 2"
    assert "by 2 ranks. Resume it with that run's --nproc" in command(resume, status=2)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert on_ranks(1, lambda: in_a_rank(resume)) == [0]


def test_ddp_searches_for_unused_parameters_only_where_there_may_be_some():
    assert not may_skip_parameters(get_peft_model(tiny_model(), lora_config()))
    assert may_skip_parameters(tiny_model("mixtral"))
    assert may_skip_parameters(tiny_model("gpt2", add_cross_attention=True))
