"""The data and jobs for the methods other than supervised tuning, and two runs that show them learning."""

import csv
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

from running import OUTPUT, trainboost

_ONLINE = "--per_device_train_batch_size 8 --max_completion_length 48"
_GROUP = f"{_ONLINE} --num_generations 8 --reward_funcs benchmarks/methods.py:ends_in_a_digit"
# The data file, and the flags.
JOBS = {
    "dpo": ("gsm8k-pairs", "--per_device_train_batch_size 2"),
    "kto": ("verdicts", "--per_device_train_batch_size 4"),
    "reward": ("gsm8k-pairs", "--per_device_train_batch_size 2"),
    "grpo": ("worked-examples", _GROUP),
    "rloo": ("worked-examples", _GROUP),
    "distillation": ("worked-examples", f"{_ONLINE} --teacher_model_name_or_path HuggingFaceTB/SmolLM2-135M"),
}
_LEARNING = "--config benchmarks/methods.yaml --overwrite --logging_steps 1 --save_strategy no"


def ends_in_a_digit(completions: list[Any], **columns: Any) -> list[float]:
    return [float(each[0]["content"][-1:].isdigit()) for each in completions]


def exact_answer(completions: list[Any], answer: list[str], **columns: Any) -> list[float]:
    """Half for an answer that ends with the right number, and half more if that is all it says."""
    texts = [each[0]["content"].strip().rstrip(".") for each in completions]
    return [(text.split()[-1:] == [right]) / 2 + (text == right) / 2 for text, right in zip(texts, answer, strict=True)]


def derive_method_data(folder: Path) -> None:
    pairs = [json.loads(line) for line in (folder / "gsm8k-pairs.jsonl").read_text().splitlines()]
    worked = [turn for pair in pairs[:2] for turn in (*pair["prompt"], *pair["chosen"])]
    sides, draw = ("chosen", "rejected"), random.Random(0)
    sums = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(200)]
    derived = {
        "verdicts": [
            {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
            for pair in pairs
            for side in sides
        ],
        "worked-examples": [{"prompt": worked + pair["prompt"]} for pair in pairs[2:]],
        "short-sums": [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums],
    }
    for name, rows in derived.items():
        (OUTPUT / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def show_learning(folder: Path) -> None:
    start = time.perf_counter()
    flags = "--per_device_train_batch_size 4 --max_steps 30 --learning_rate 1e-4 --eval_fraction 0.05"
    data = "--data", folder / "gsm8k-pairs.jsonl", "--output", OUTPUT / "dpo"
    print(trainboost("dpo", *_LEARNING.split(), *flags.split(), "--eval_steps", 10, "--eval_strategy", "steps", *data))
    print(f"DPO took {time.perf_counter() - start:.0f} s.")

    start = time.perf_counter()
    flags = "--per_device_train_batch_size 16 --num_generations 8 --max_completion_length 12 --max_steps 40"
    flags += " --learning_rate 3e-4 --reward_funcs benchmarks/methods.py:exact_answer"
    data = "--data", OUTPUT / "short-sums.jsonl", "--output", OUTPUT / "grpo"
    trainboost("grpo", *_LEARNING.split(), *flags.split(), *data)
    with (OUTPUT / "grpo/steps.csv").open() as file:
        rewards = [float(row["reward"]) for row in csv.DictReader(file)]
    first, last = statistics.mean(rewards[:5]), statistics.mean(rewards[-5:])
    print(
        f"GRPO took {time.perf_counter() - start:.0f} s. Mean reward, first and last 5 steps: {first:.2f}, {last:.2f}"
    )
