"""`trainboost train --torch_compile` keeps the patches, under a real SFTTrainer."""

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from trainboost_kit.testing.parity import assert_parity

TRAIN = (
    "train --model llama --data sums.jsonl --per_device_train_batch_size 2 --optim sgd --learning_rate 0.1 "
    "--lr_scheduler_type constant --use_peft --lora_target_modules all-linear --lora_dropout 0 --allocator system"
)


def run(command, flags):
    """What it printed, the trained B matrices, which start at zero, and the number of graphs."""
    torch.compiler.reset()
    counters.clear()
    printed = command(f"{TRAIN} --output run --overwrite {flags}")
    updates = {name: each.clone() for name, each in load_file("run/adapter_model.safetensors").items() if "_B" in name}
    return printed, updates, counters["stats"]["unique_graphs"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.slow
def test_a_compiled_run_keeps_the_patches_and_learns_what_stock_learns(command, backend, checkpointing):
    flags = f"--activation_checkpointing {checkpointing} --max_steps 6"
    _, stock, _ = run(command, f"{flags} --accel none")
    printed, ours, graphs = run(command, f"{flags} --torch_compile --torch_compile_backend {backend}")
    assert {"rms_norm", "rope", "gated_mlp", "lora", "lm_head", "unpadding"} <= printed.backends.keys(), printed
    assert "ran stock" not in printed
    assert_parity(ours, stock)
    assert graphs > 0


@pytest.mark.slow
def test_new_lengths_compile_nothing_and_we_add_few_graphs(command):
    compiled = "--torch_compile --torch_compile_backend eager --activation_checkpointing false"
    stock, early, late = (
        run(command, f"{compiled} {flags}")[2]
        for flags in ("--max_steps 12 --accel none", "--max_steps 4", "--max_steps 12")
    )
    assert late == early
    assert late <= stock + 4
