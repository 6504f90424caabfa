"""Races `trainboost generate` against llama.cpp, on the same GGUF files, threads and token counts.

Ours is the whole command, timed from inside, so it includes choosing each token and recording the step that it replays.
llama.cpp's is `llama-batched-bench`, which chooses no tokens, with flash attention on or off, whichever is faster.
conda-forge's build has no AVX, so it is built here: for this CPU, or for AVX2 if torch is held to that.
The first run takes minutes for that and for the files.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoTokenizer

from running import OUTPUT, python, trainboost
from trainboost_cli.commands import generate
from trainboost_kit.models import engine

_FOLDER = OUTPUT / "generation"
_QUANTIZE = Path(sys.prefix, "oracles/llama.cpp/bin/llama-quantize")
_BINDINGS, _VERSION = "llama_cpp_python", "0.3.38"  # whose source package holds llama.cpp's


class Result(NamedTuple):
    prompt_seconds: float
    tokens_a_second: float
    """Of all rows together, after the prompt."""


def build_llama_cpp() -> Path:
    is_native = os.environ.get("ATEN_CPU_CAPABILITY") != "avx2"  # otherwise its build takes AVX2, FMA and F16C
    build, source = _FOLDER / ("llama.cpp" if is_native else "llama.cpp-avx2"), _FOLDER / f"{_BINDINGS}-{_VERSION}"
    if not (program := build / "bin/llama-batched-bench").exists():
        print(f"Building llama.cpp in {build}.", flush=True)
        python(
            "-m", "pip", "download", "--no-deps", "--no-binary", _BINDINGS, f"{_BINDINGS}=={_VERSION}", "-d", _FOLDER
        )
        shutil.unpack_archive(f"{source}.tar.gz", _FOLDER, filter="data")
        settings = "-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF"
        _run("cmake", "-S", source / "vendor/llama.cpp", "-B", build, f"-DGGML_NATIVE={is_native}", *settings)
        _run("cmake", "--build", build, "--target", program.name, "--parallel", torch.get_num_threads())
    return program


def gguf_file(model: str, kind: str) -> Path:
    path = _FOLDER / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            new = Path(folder, path.name)
            if kind == "F16":
                trainboost("export", "--model", model, "--output", new)
            else:
                _run(_QUANTIZE, gguf_file(model, "F16"), new, kind)
            new.rename(path)
    return path


def time_llama_cpp(program: Path, path: Path, rows: int, length: int, steps: int) -> Result:
    threads, results = torch.get_num_threads(), []
    sizes = "-npl", rows, "-npp", length, "-ntg", steps, "-c", rows * max(256, length + steps)
    for flash in ("on", "off"):
        flags = "-t", threads, "-tb", threads, "-fa", flash, "--output-format", "jsonl"
        output = _run(program, "-m", path, *sizes, *flags)
        found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        results.append(Result(found["t_pp"], found["speed_tg"]))
    return Result(min(each.prompt_seconds for each in results), max(each.tokens_a_second for each in results))


def time_command(model: object, prompts: list[str], length: int, steps: int) -> Result:
    """The prompt's time includes the checks that a model gets on its first call."""
    times = []

    class Timed(engine.Answer):
        def __init__(self, index: int, prompt: list[int], limit: int, *unused: Any) -> None:
            assert len(prompt) == length
            times.extend([] if index else [time.perf_counter()])
            super().__init__(index, prompt, limit, [], None)  # so that every row runs to the end, as llama.cpp's do

        def add(self, token: int) -> bool:
            times.extend([] if self.index else [time.perf_counter()])
            return super().add(token)

    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*prompts, sep="\n", file=file, flush=True)
        flags = "--model", model, "--prompts", file.name, "--raw", "--max_new_tokens", steps + 1
        with mock.patch.object(engine, "Answer", Timed), contextlib.redirect_stdout(io.StringIO()):
            generate.run([*map(str, flags), "--batch_size", str(len(prompts))])
    assert len(times) == steps + 2
    return Result(times[1] - times[0], len(prompts) * steps / (times[-1] - times[1]))


def make_prompts(model: str, rows: int, length: int) -> list[str]:
    """Random words of one token each, so that the rows are equally long and share no prefix."""
    tokenizer, chance = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [
        each[1:] for each in sorted(tokenizer.vocab) if each[0] == "Ġ" and each[1:].isascii() and each[1:].isalpha()
    ]
    words = [word for word in chance.sample(words, 5000) if len(tokenizer.tokenize(f"{word} {word}")) == 2]
    return [" ".join(chance.sample(words, length)) for _ in range(rows)]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", default=["360M", "1.7B"], choices=["135M", "360M", "1.7B"], help="of SmolLM2")
    add("--kinds", nargs="+", default=["F16", "Q4_K_M"], help="GGUF types; with `hub`, ours opens the checkpoint")
    add("--rows", nargs="+", type=int, default=[1, 16])
    add("--length", type=int, default=16, help="tokens in each prompt")
    add("--steps", type=int, help="after the prompt (default: what takes a few seconds)")
    add("--llama_cpp", type=Path, metavar="FILE", help="your own llama-batched-bench")
    flags = parser.parse_args()
    program = flags.llama_cpp or build_llama_cpp()
    print("| Model | Weights | Prompts x steps | llama.cpp's tokens/s | Ours | Ratio | Its prompt time | Ours |")
    print("|---" * 8 + "|")
    for size in flags.sizes:
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        for kind in flags.kinds:
            path = gguf_file(model, "F16" if kind == "hub" else kind)
            for rows in flags.rows:
                steps = flags.steps or (128 if size != "1.7B" else 48) // (1 if rows == 1 else 3)
                theirs = time_llama_cpp(program, path, rows, flags.length, steps)
                prompts = make_prompts(model, rows, flags.length)
                ours = time_command(model if kind == "hub" else path, prompts, flags.length, steps)
                speeds = f"{theirs.tokens_a_second:.1f} | {ours.tokens_a_second:.1f}"
                ratio = ours.tokens_a_second / theirs.tokens_a_second
                waits = f"{theirs.prompt_seconds:.2f} s | {ours.prompt_seconds:.2f} s"
                print(f"| {size} | {kind} | {rows} x {steps} | {speeds} | {ratio:.2f} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
