"""Races conversations with reasoning against stock on a row for each answer, and against our own plain rows."""

import json
import sys
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from running import MODEL, OUTPUT, trainboost

_TURNS, _STEPS = 8, 2  # one more step warms up
_JOB = "bench --config benchmarks/reference.yaml --max_length 8192 --train_sampling_strategy sequential --json --only"
_STOCK = "--accel none --padding_free false"

Row = dict[str, list[int]]


def conversations(folder: Path, shows_steps: bool) -> list[list[dict[str, str]]]:
    """Each turn is a problem of GSM8K, with its worked steps as the reasoning."""
    turns = []
    for line in (folder / "gsm8k-train.jsonl").read_text().splitlines()[: _TURNS * (_STEPS + 1)]:
        row = json.loads(line)
        steps, result = row["completion"][0]["content"].split("\n#### ")
        answer = f"{steps}\n" * shows_steps + f"The answer is {result}."
        turns.append([*row["prompt"], {"role": "assistant", "reasoning_content": steps, "content": answer}])
    return [[*chain(*turns[start : start + _TURNS])] for start in range(0, len(turns), _TURNS)]


def expand(messages: list[dict[str, str]], tokenizer: Any) -> list[Row]:
    """A row for each answer, on the context that it is served with."""
    rows = []
    for end in range(2, len(messages) + 1, 2):
        prompt = tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages[:end])["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return rows


def plain_rows(branches: list[Row], count: int) -> list[Row]:
    """The same distinct tokens and labels, as this many rows with nothing to share."""
    parts, previous, size = [], list[int](), len(branches) // count
    for row in branches:
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(previous, row["input_ids"], strict=False))])
        parts.append({name: values[shared:] for name, values in row.items()})
        previous = row["input_ids"]
    groups = (parts[start : start + size] for start in range(0, len(parts), size))
    return [{name: [*chain(*(part[name] for part in group))] for name in parts[0]} for group in groups]


def race_turn_trees(folder: Path, shows_steps: bool = False) -> None:
    """A step is one conversation. With `shows_steps`, each answer repeats its steps, so the contexts are longer."""
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen3_chat_template

    (output := OUTPUT / "turn-trees").mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=qwen3_chat_template)
    talks = conversations(folder, shows_steps)
    trees = [expand(each, tokenizer) for each in talks]
    data: dict[str, list[Any]] = {"trees": [{"messages": each} for each in talks], "expanded": [*chain(*trees)]}
    data |= {f"plain-{count}": [row for each in trees for row in plain_rows(each, count)] for count in (1, 2, _TURNS)}
    for name, rows in data.items():
        (output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def flags(name: str, rows: int, accumulation: int = 1, checkpointing: bool = False) -> str:
        batch = f"--per_device_train_batch_size {rows} --gradient_accumulation_steps {accumulation}"
        return f"--data {output / name}.jsonl {batch} --activation_checkpointing {checkpointing}"

    timed = data["plain-1"][1:]
    distinct = sum(len(row["input_ids"]) for row in timed) / _STEPS
    ours = "--chat_template_path qwen3 --assistant_only_loss"
    contenders = {
        # Without checkpointing this needs 17 GB, and more than twice that on the longer rows.
        "stock, one batch": f"{_STOCK} {flags('expanded', _TURNS, checkpointing=shows_steps)}",
        "stock, a row at a time": f"{_STOCK} {flags('expanded', 1, _TURNS)}",
        "trainboost": f"{ours} {flags('trees', 1)}",
        **{f"plain rows of {distinct / n:.0f}": flags(f"plain-{n}", n) for n in (1, 2, _TURNS)},
    }
    command = [*_JOB.split(), *(f"--also={name}={each}" for name, each in contenders.items())]
    found = trainboost(*command, "--data", output / "expanded.jsonl", "--steps", _STEPS, "--rounds", 1)
    results = json.loads(found)["contenders"]
    if failures := [f"{name}: {row['error']}" for name, row in results.items() if "error" in row]:
        sys.exit("\n".join(failures))

    expanded = sum(len(row["input_ids"]) for tree in trees[1:] for row in tree) / _STEPS
    labelled = sum(label != -100 for row in timed for label in row["labels"]) / _STEPS / distinct
    print(f"\nA conversation has {expanded:,.0f} tokens in all, {distinct:,.0f} distinct, {labelled:.0%} labelled.\n")
    print("| | Precision | Distinct tokens/s | Our speed | Peak, GB | Our memory | Loss |\n" + "|---" * 7 + "|")
    own = results["trainboost"]
    for name, row in results.items():
        seconds, peak = row["seconds_per_step"], row["peak_bytes"]
        speed = f"{distinct / seconds:,.0f} | {seconds / own['seconds_per_step']:.2f}x"
        memory = f"{peak / 1e9:.2f} | {own['peak_bytes'] / peak:.2f}"
        print(f"| {name} | {row['precision']} | {speed} | {memory} | {row['loss']:.4f} |")
    if any(row["is_stock"] and abs(row["loss"] / own["loss"] - 1) > 0.01 for row in results.values()):
        sys.exit("The losses differ by more than 1%.")
