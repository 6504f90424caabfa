"""The races behind docs/benchmarks.md. Most are one `trainboost bench` command, which is printed before it runs."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from attention_scaling import measure_scaling
from chart import draw
from layouts import race_layouts
from long_context import race_budgets
from methods import JOBS, derive_method_data, show_learning
from models import ADAPTED, HYBRIDS, draw_pictures, learn_from_pictures, save_hybrid
from plans import check_plans
from quantization import race_quantizers, save_rounded, train_and_merge, tune_and_export
from running import MODEL, OUTPUT, python, trainboost
from streaming import race_streaming
from trainboost_cli.commands.bench import table
from trainboost_kit.kernels.cpu import has_bfloat16
from unsloth_race import race_unsloth

_OFF = "--activation_checkpointing false"
_LIBRARY = f"{_OFF} --allocator system"  # as a Python host runs, unless it calls keep_freed_memory()
_FASTEST_STOCK = ["stock-no-checkpointing", "stock-no-checkpointing-padding-free"]
_EXTRAS = {
    "stock-keeping-memory": f"--accel none {_OFF} --padding_free true --allocator keep",
    "stock-torch-compile": f"--accel none {_OFF} --padding_free true --torch_compile",
    "trainboost-torch-compile": f"{_LIBRARY} --torch_compile",
    "fused-ops-alone": f"--accel configs/fused-ops.yaml {_LIBRARY}",
    "padding-free-alone": f"--accel configs/padding-free.yaml {_LIBRARY}",
    "both-without-sharing": f"--accel configs/no-sharing.yaml {_LIBRARY}",
    "trainboost-python-api": _LIBRARY,
    "trainboost-budgeted": "--activation_budget 200MB",
    "stock-nf4": f"--accel none {_OFF} --load_in_4bit",
    "stock-nf4-padding-free": f"--accel none {_OFF} --padding_free true --load_in_4bit",
    "trainboost-nf4": f"{_OFF} --load_in_4bit",
    "trainboost-gguf": f"{_OFF} --model {OUTPUT / 'Q4_K_M.gguf'}",
    "trainboost-gptq": f"{_OFF} --model {OUTPUT / 'gptq'}",
}
_PAIRS = {
    f"{side}-{name}": f"{flags} {change}"
    for name, change in {"dropout": "--lora_dropout 0.05", "bfloat16": "--dtype bfloat16 --bf16 true"}.items()
    for side, flags in {"stock": f"--accel none {_OFF} --padding_free true", "trainboost": _LIBRARY}.items()
}
_EXTRAS |= _PAIRS
_GRANITE = "--model ibm-granite/granite-3.1-1b-a400m-instruct --per_device_train_batch_size 2 --max_length 256"
_ATTENTION_LORA = f"{_GRANITE} --lora_target_modules q_proj k_proj v_proj o_proj"
_EXPERT_LORA = f"{_ATTENTION_LORA} --lora_target_parameters experts.gate_up_proj experts.down_proj"
_OURS = ["trainboost-python-api", "trainboost-no-checkpointing"]

# The data file, the flags, and the contenders.
RACES = {
    "reference": (
        "instructions",
        "--steps 5 --rounds 3",
        ["stock-padding-free", *_FASTEST_STOCK, "stock-keeping-memory", "fused-ops-alone", *_OURS],
    ),
    "headlines": (
        "instructions",
        "--steps 4 --rounds 1",
        [_FASTEST_STOCK[1], *_OURS, "stock-nf4-padding-free", "trainboost-nf4", *_PAIRS],
    ),
    "dropout": ("instructions", "--steps 5 --rounds 3 --lora_dropout 0.05", [_FASTEST_STOCK[1], _OURS[0]]),
    "bfloat16": ("instructions", "--steps 5 --rounds 3 --dtype bfloat16 --bf16 true", [*_FASTEST_STOCK, _OURS[0]]),
    "switches": (
        "instructions",
        "--steps 4 --rounds 1",
        ["stock-defaults", _FASTEST_STOCK[1], "trainboost", "padding-free-alone", "both-without-sharing", _OURS[0]],
    ),
    "compile": (
        "instructions",
        "--steps 4 --untimed 3 --rounds 1",
        ["stock-torch-compile", "trainboost-torch-compile", _FASTEST_STOCK[1], _OURS[0]],
    ),
    "gsm8k": (
        "gsm8k-train",
        "--steps 2 --rounds 2 --model HuggingFaceTB/SmolLM2-360M-Instruct",
        [*_FASTEST_STOCK, _OURS[0]],
    ),
    "system-prompt": ("system-prompt", "--steps 2 --rounds 2 --max_length 1024", [*_FASTEST_STOCK, _OURS[0]]),
    "equal-lengths": ("equal-lengths", "--steps 4 --rounds 3", ["fused-ops-alone", _OURS[0]]),
    "4-bit": (
        "instructions",
        "--steps 4 --rounds 2",
        [_OURS[1], "stock-nf4", "stock-nf4-padding-free", "trainboost-nf4", "trainboost-gptq"],
    ),
    "gguf": ("instructions", "--steps 5 --rounds 3", [_OURS[1], "trainboost-gguf"]),
    "large": (
        "full-rows",
        f"--steps 1 --rounds 1 --per_device_train_batch_size 1 --model {OUTPUT / 'gptq-1.7b'}",
        ["trainboost"],
    ),
    "expert-lora": (
        "instructions",
        f"--steps 2 --rounds 1 {_EXPERT_LORA}",
        [*_FASTEST_STOCK, _OURS[0], "trainboost-nf4"],
    ),
    "attention-lora": ("instructions", f"--steps 3 --rounds 2 {_ATTENTION_LORA}", [*_FASTEST_STOCK, _OURS[0]]),
    **{
        family: (
            "instructions",
            f"--steps 2 --rounds 1 --model {OUTPUT / family} {ADAPTED}",
            [_FASTEST_STOCK[0], _OURS[1]],
        )
        for family in HYBRIDS
    },
    "vision": (
        "illustrated",
        f"--steps 2 --rounds 1 --model {OUTPUT / 'smolvlm'} --lora_target_modules .*text_model.*_proj",
        [_FASTEST_STOCK[0], _OURS[1]],
    ),
    **{
        method: (
            data,
            f"--method {method} --steps {1 if data == 'worked-examples' else 2} --rounds 1 {flags}",
            [_FASTEST_STOCK[0], _OURS[1], *["trainboost-budgeted"] * (method == "grpo")],
        )
        for method, (data, flags) in JOBS.items()
    },
}
_PROFILE = f"benchmarks/step_profile.py --config benchmarks/reference.yaml --steps 10 {_LIBRARY}"
_OTHERS: dict[str, Callable[[Path], None]] = {
    "unsloth": race_unsloth,
    "profile": lambda folder: python(*_PROFILE.split(), "--data", folder / "instructions.jsonl"),
    "host-time": lambda folder: python(
        "-m", "trainboost_devtools.pretend_gpu", "--triton=stub", "benchmarks/host_time.py"
    ),
    "scaling": lambda folder: measure_scaling(MODEL),
    "quantizers": race_quantizers,
    "adapter": train_and_merge,
    "layouts": race_layouts,
    "streaming": lambda folder: race_streaming(),
    "long-context": race_budgets,
    "export": lambda folder: tune_and_export(),
    "learning": show_learning,
    "pictures": learn_from_pictures,
    "plan": lambda folder: check_plans(),
}


def derive_data(instructions: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [json.loads(line) for line in instructions.read_text().splitlines()]
    words = " ".join(Path("LICENSE").read_text().split())
    system = {"role": "system", "content": tokenizer.decode(tokenizer(words).input_ids[:400])}
    answers = [token for row in rows for token in tokenizer(row["completion"][0]["content"]).input_ids]
    derived = {
        "system-prompt": [{**row, "prompt": [system, *row["prompt"]]} for row in rows],
        "equal-lengths": [{"input_ids": answers[start : start + 160]} for start in range(0, len(answers) - 160, 160)],
        "full-rows": [{"input_ids": answers[start : start + 512]} for start in range(0, len(answers) - 512, 512)],
    }
    for name, examples in derived.items():
        (OUTPUT / f"{name}.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))


def race(name: str, folder: Path, rounds: int | None) -> None:
    data, flags, contenders = RACES[name]
    path = (folder if data.startswith(("instructions", "gsm8k")) else OUTPUT) / f"{data}.jsonl"
    if name == "bfloat16" and not has_bfloat16():
        print("\nThis CPU has no bfloat16 instructions, so that race is left out.")
        return
    if name in HYBRIDS:
        save_hybrid(name)
    if name == "vision":
        draw_pictures(folder)
    if name == "large":
        save_rounded("HuggingFaceTB/SmolLM2-1.7B-Instruct", OUTPUT / "gptq-1.7b")
    if name == "gguf" and not (OUTPUT / "Q4_K_M.gguf").exists():
        trainboost("export", "--model", MODEL, "--output", OUTPUT / "Q4_K_M.gguf", "--quant", "Q4_K_M")
    if name == "4-bit" and not (OUTPUT / "gptq").exists():
        race_quantizers(folder)
    config = f"benchmarks/{'methods' if name in JOBS else 'reference'}.yaml"
    command = ["bench", "--config", config, "--data", str(path), *flags.split(), "--json"]
    command += ["--rounds", str(rounds)] if rounds else []
    command += [f"--also={contender}={_EXTRAS[contender]}" for contender in contenders if contender in _EXTRAS]
    command += ["--only", *(contender for contender in contenders if contender not in _EXTRAS)]
    found = trainboost(*command)
    (OUTPUT / f"{name}.json").write_text(found)
    print(table(json.loads(found)), flush=True)
    if name == "reference":
        (OUTPUT / "reference.svg").write_text(draw(json.loads(found)))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data that docs/benchmarks.md describes")
    parser.add_argument("--only", nargs="+", choices=[*_OTHERS, *RACES], default=[*_OTHERS, *RACES])
    parser.add_argument("--rounds", type=int, help="for the `bench` races and `unsloth` (default: their own)")
    flags = parser.parse_args()
    if not (flags.folder / "instructions.jsonl").is_file():
        parser.error(f"{flags.folder.resolve()} has no instructions.jsonl. docs/benchmarks.md describes the data.")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    derive_data(flags.folder / "instructions.jsonl")
    if {*JOBS, "learning"} & {*flags.only}:
        derive_method_data(flags.folder)
    for name in flags.only:
        if name == "unsloth" and flags.rounds:
            race_unsloth(flags.folder, flags.rounds)
        elif name in _OTHERS:
            _OTHERS[name](flags.folder)
        else:
            race(name, flags.folder, flags.rounds)


if __name__ == "__main__":
    main()
