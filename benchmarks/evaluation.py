"""Races `trainboost evaluate` against stock transformers in float32. Each side's time includes loading the model."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from running import MODEL


def race_answers(folder: Path, rows: int = 200, batch_sizes: Sequence[int] = (16,), length: int = 256) -> None:
    """GSM8K after four worked examples. Stock gets its prompts sorted by length, and 16 at a time beat 8 and 32."""
    test, train = folder / "gsm8k-test.jsonl", folder / "gsm8k-train.jsonl"
    flags = "--metric", "number", "--shots", 4, "--shots_data", train, "--limit", rows, "--max_new_tokens", length
    ours, answers = _evaluate(test, *flags)
    shots = [turn for row in _read(train, 4) for turn in row["prompt"] + row["completion"]]
    chats, times = [shots + row["prompt"] for row in _read(test, rows)], []
    for size in batch_sizes:
        start, (model, tokenizer) = time.perf_counter(), _load()
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        order, equal = sorted(range(rows), key=lambda at: len(prompts[at])), 0
        for batch in (order[at : at + size] for at in range(0, rows, size)):
            inputs = tokenizer.pad({"input_ids": [prompts[at] for at in batch]}, return_tensors="pt")
            found = model.generate(**inputs, max_new_tokens=length, do_sample=False)[:, inputs.input_ids.shape[1] :]
            texts = tokenizer.batch_decode(found, skip_special_tokens=True)
            equal += sum(text == answers[at] for at, text in zip(batch, texts, strict=True))
        times.append(time.perf_counter() - start)
        print(f"stock, batches of {size}: {times[-1]:.1f} s, {equal} of {rows} answers equal ours", flush=True)
    print(f"evaluate: {ours:.1f} s, {min(times) / ours:.2f}x the best of those", flush=True)


def race_choices(folder: Path, rows: int = 100) -> None:
    """GSM8K's results among three wrong ones, after five such examples. Stock runs a row's options as one batch."""
    import torch

    shots, questions = (
        _with_options(folder / f"gsm8k-{n}.jsonl", count) for n, count in (("train", 5), ("test", rows))
    )
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*map(json.dumps, shots + questions), sep="\n", file=file, flush=True)
        ours, answers = _evaluate(Path(file.name), "--metric", "choice", "--shots", 5)
    start, (model, tokenizer), equal = time.perf_counter(), _load(), 0
    turns = [turn for row in shots for turn in (*row["prompt"], {"role": "assistant", "content": row["answer"]})]
    for row, answer in zip(questions, answers, strict=True):
        prompt = tokenizer.apply_chat_template(turns + row["prompt"], add_generation_prompt=True, return_dict=False)
        options = tokenizer(row["choices"], add_special_tokens=False).input_ids
        width = max(map(len, options))
        ids = torch.tensor([prompt + each + [0] * (width - len(each)) for each in options])
        with torch.no_grad():
            scores = model(ids[:, :-1], logits_to_keep=width, use_cache=False).logits.log_softmax(-1)
        sums = [own[range(len(each)), each].sum() for own, each in zip(scores, options, strict=True)]
        equal += row["choices"][sums.index(max(sums))] == answer
    stock = time.perf_counter() - start
    print(
        f"choice: stock {stock:.1f} s, evaluate {ours:.1f} s, {stock / ours:.2f}x; {equal} of {rows} equal", flush=True
    )


def measure_memory(folder: Path, rows: int = 64) -> None:
    """The peak of the whole process, at these rows and at ten times as many."""
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as output:
            command = _command(folder / "gsm8k-train.jsonl", output, "--limit", count, "--max_new_tokens", 16)
            process = subprocess.Popen([sys.executable, "-m", "trainboost_cli", *command], stdout=subprocess.DEVNULL)
            _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit("evaluate failed")
        print(f"evaluate, {count:,} rows: peak {usage.ru_maxrss * 1024 / 1e9:.3f} GB", flush=True)


def _command(data: Path, output: str, *flags: object) -> list[str]:
    return [*map(str, ("evaluate", "--model", MODEL, "--dtype", "float32", "--data", data, "--output", output, *flags))]


def _evaluate(data: Path, *flags: object) -> tuple[float, list[str]]:
    """Its seconds, without the imports, as for stock, and its answers."""
    import trainboost_cli.evaluation.session  # noqa: F401
    from trainboost_cli.main import main

    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        if status := main(_command(data, output, *flags)):
            sys.exit(status)
        return time.perf_counter() - start, [each["answer"] for each in _read(Path(output, "answers.jsonl"))]


def _load() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model, AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def _read(path: Path, count: int | None = None) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()[:count]]


def _with_options(path: Path, count: int) -> list[Any]:
    rows = []
    for at, row in enumerate(_read(path, count)):
        right = int(row["completion"][0]["content"].split()[-1].replace(",", ""))
        options = [f"The answer is {right + step - at % 4}." for step in range(4)]
        rows.append({"prompt": row["prompt"], "choices": options, "answer": options[at % 4]})
    return rows
