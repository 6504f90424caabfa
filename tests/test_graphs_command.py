"""`trainboost train --accel configs/cuda-graphs.yaml` replays merged passes, under a real SFTTrainer."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity

CONFIG = Path(__file__).parents[1] / "configs/cuda-graphs.yaml"
TRAIN = (
    "train --model small --data sums.jsonl --output run --overwrite --max_steps 6 --per_device_train_batch_size 1 "
    "--gradient_accumulation_steps 2 --optim sgd --learning_rate 0.1 --lr_scheduler_type constant --use_peft "
    "--lora_target_modules q_proj --lora_dropout 0 --dtype float32 --bf16 false --allocator system"
)


@pytest.mark.slow
@pytest.mark.pretend_gpu
def test_merged_passes_replay_and_learn_what_stock_learns(command):
    for part in (tiny_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), tiny_tokenizer()):
        part.save_pretrained("small")
    rows = Path("sums.jsonl")
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:2]))

    def run(accel):
        printed = command(f"{TRAIN} --accel {accel}")
        saved = load_file("run/adapter_model.safetensors")
        return printed, {name: each.clone() for name, each in saved.items() if "_B" in name}

    (_, stock), (printed, ours) = run("none"), run(CONFIG)
    assert_parity(ours, stock)
    assert {"cuda_graphs", "merging"} <= printed.backends.keys(), printed
