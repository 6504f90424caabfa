"""The races behind docs/benchmarks.md. Most are one `trainboost bench` command, which is printed before it runs."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agents import race_agents
from attention_scaling import measure_scaling
from evaluation import measure_memory, race_answers, race_choices
from layouts import race_layouts
from long_context import race_budgets
from methods import JOBS, derive_method_data, show_learning
from models import ADAPTED, HYBRIDS, draw_pictures, learn_from_pictures, save_hybrid
from plans import check_plans
from quantization import race_quantizers, train_and_merge, tune_and_export
from running import MODEL, OUTPUT, python, trainboost
from streaming import race_streaming
from sweeps import race_sweep
from trainboost_cli.commands.bench import table
from turn_trees import race_turn_trees
from unsloth_race import race_unsloth
from zero_advantage import race_zero_advantage

_OFF = "--activation_checkpointing false"
_PADDED, _STOCK, _OURS = "stock-no-checkpointing", "stock-no-checkpointing-padding-free", "trainboost-no-checkpointing"
_ACCUMULATED = "--per_device_train_batch_size 1 --gradient_accumulation_steps"
_FLOAT32 = "trainboost-float32"
_EXTRAS = {
    _FLOAT32: f"{_OFF} --dtype float32",
    "stock-torch-compile": f"--accel none {_OFF} --padding_free true --torch_compile",
    "trainboost-torch-compile": f"{_OFF} --torch_compile",
    "fused-ops-alone": f"--accel configs/fused-ops.yaml {_OFF}",
    "padding-free-alone": f"--accel configs/padding-free.yaml {_OFF}",
    "trainboost-nf4": f"{_OFF} --load_in_4bit",
    "trainboost-gguf": f"{_OFF} --model {OUTPUT / 'Q4_K_M.gguf'}",
    "trainboost-gptq": f"{_OFF} --model {OUTPUT / 'gptq'}",
    "unmerged": f"{_OFF} --accel benchmarks/unmerged.yaml",
    "one-batch-of-8": f"{_OFF} --per_device_train_batch_size 8 --gradient_accumulation_steps 1",
    "one-batch-of-4": f"{_OFF} --per_device_train_batch_size 4 --gradient_accumulation_steps 1",
}
_GRANITE = "--model ibm-granite/granite-3.1-1b-a400m-instruct --per_device_train_batch_size 2 --max_length 256"
_EXPERT_LORA = "--lora_target_modules q_proj k_proj v_proj o_proj"
_EXPERT_LORA += " --lora_target_parameters experts.gate_up_proj experts.down_proj"
_LOSS_BOUNDS = {"float32": 1e-3, "mixed": 1e-2}  # relative, after a few steps of AdamW


class Race(NamedTuple):
    """One `trainboost bench` command. Every contender gets the flags, and its own fastest precision."""

    flags: str
    contenders: Sequence[str] = (_STOCK, _OURS)
    data: str = "instructions"
    has_one_loss: bool = True
    """Whether the contenders have the same weights, and draw no random numbers."""


RACES = {
    "reference": Race("--steps 5 --rounds 3", [_STOCK, _FLOAT32, _OURS]),
    "1.7B": Race("--steps 2 --rounds 1 --model HuggingFaceTB/SmolLM2-1.7B-Instruct", [_FLOAT32, _OURS]),
    "system-allocator": Race("--steps 5 --rounds 3 --allocator system"),
    "settings": Race(
        "--steps 4 --rounds 1",
        ["stock-defaults", _PADDED, _STOCK, "padding-free-alone", "fused-ops-alone", "trainboost", _OURS],
    ),
    "merging": Race(f"--steps 3 --rounds 2 {_ACCUMULATED} 8", [_PADDED, "unmerged", _OURS, "one-batch-of-8"]),
    "merging-dpo": Race(
        f"--method dpo --steps 2 --rounds 2 {_ACCUMULATED} 4", ["unmerged", _OURS, "one-batch-of-4"], "gsm8k-pairs"
    ),
    "merging-streamed": Race(
        f"--steps 2 --rounds 2 {_ACCUMULATED} 8 --memory_budget 2GiB --allocator system",
        ["unmerged", _OURS, "one-batch-of-8"],
    ),
    "dropout": Race("--steps 4 --rounds 1 --lora_dropout 0.05", has_one_loss=False),
    "full": Race("--steps 4 --rounds 1 --use_peft false"),
    "nf4": Race("--steps 4 --rounds 1 --load_in_4bit"),
    "formats": Race("--steps 4 --rounds 2", [_OURS, "trainboost-nf4", "trainboost-gguf"], has_one_loss=False),
    "gptq": Race("--steps 4 --rounds 2", [_OURS, "trainboost-gptq"], has_one_loss=False),
    "compile": Race(
        "--steps 4 --untimed 3 --rounds 1", ["stock-torch-compile", "trainboost-torch-compile", _STOCK, _OURS]
    ),
    "gsm8k": Race("--steps 2 --rounds 1 --model HuggingFaceTB/SmolLM2-360M-Instruct", data="gsm8k-train"),
    "system-prompt": Race("--steps 2 --rounds 1 --max_length 1024", data="system-prompt"),
    "expert-lora": Race(f"--steps 2 --rounds 1 {_GRANITE} {_EXPERT_LORA}"),
    **{
        family: Race(f"--steps 2 --rounds 1 --model {OUTPUT / family} {ADAPTED}", [_PADDED, _OURS])
        for family in HYBRIDS
    },
    "vision": Race(
        f"--steps 2 --rounds 1 --model {OUTPUT / 'smolvlm'} --lora_target_modules .*text_model.*_proj",
        [_PADDED, _OURS],
        "illustrated",
    ),
    **{
        method: Race(
            f"--method {method} --steps {1 if data == 'worked-examples' else 2} --rounds 1 {flags}",
            [_PADDED, _OURS],
            data,
            has_one_loss=data != "worked-examples",
        )
        for method, (data, flags) in JOBS.items()
    },
}
_PROFILE = f"benchmarks/step_profile.py --config benchmarks/reference.yaml --steps 10 {_OFF}"
_SIMULATED = "-m", "trainboost_devtools.pretend_gpu", "--triton=stub"
_SCRIPTS = "benchmarks/script_speed.py --jobs reference full budget --steps 3"
_OTHERS: dict[str, Callable[[Path], None]] = {
    "unsloth": race_unsloth,
    "gradient-error": lambda folder: python("benchmarks/precision.py", "gradient", folder),
    "held-out-loss": lambda folder: python("benchmarks/precision.py", "training", folder),
    "generation": lambda folder: python("benchmarks/generation.py"),
    "evaluate": race_answers,
    "choice": race_choices,
    "evaluate-memory": measure_memory,
    "sweep": race_sweep,
    "turn-trees": race_turn_trees,
    "turn-trees-long": lambda folder: race_turn_trees(folder, shows_steps=True),
    "agents": race_agents,
    "zero-advantage": race_zero_advantage,
    "encoders": lambda folder: python("benchmarks/encoders.py", folder / "instructions.jsonl", "--steps", 2),
    "commands": lambda folder: python("benchmarks/commands.py"),
    "profile": lambda folder: python(*_PROFILE.split(), "--data", folder / "instructions.jsonl"),
    "host-time": lambda folder: python(*_SIMULATED, "benchmarks/host_time.py"),
    "graphs": lambda folder: python(
        *_SIMULATED, "benchmarks/graphs.py", folder / "instructions.jsonl", folder / "gsm8k-train.jsonl"
    ),
    "script-speed": lambda folder: python(*_SCRIPTS.split(), "--data", folder / "instructions.jsonl"),
    "resident-growth": lambda folder: python("benchmarks/resident_growth.py"),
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
        "full-rows": [{"input_ids": answers[start : start + 512]} for start in range(0, len(answers) - 512, 512)],
    }
    for name, examples in derived.items():
        (OUTPUT / f"{name}.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))


def race(name: str, folder: Path, rounds: int | None) -> bool:
    """Print the race's table. Returns whether the losses that should agree do."""
    flags, contenders, data, has_one_loss = RACES[name]
    path = (folder if data.startswith(("instructions", "gsm8k")) else OUTPUT) / f"{data}.jsonl"
    if name in HYBRIDS:
        save_hybrid(name)
    if name == "vision":
        draw_pictures(folder)
    if name == "formats" and not (OUTPUT / "Q4_K_M.gguf").exists():
        trainboost("export", "--model", MODEL, "--output", OUTPUT / "Q4_K_M.gguf", "--quant", "Q4_K_M")
    if name == "gptq" and not (OUTPUT / "gptq").exists():
        race_quantizers(folder)
    config = f"benchmarks/{'methods' if '--method' in flags else 'reference'}.yaml"
    command = ["bench", "--config", config, "--data", str(path), *flags.split(), "--json"]
    command += ["--rounds", str(rounds)] if rounds else []
    command += [f"--also={contender}={_EXTRAS[contender]}" for contender in contenders if contender in _EXTRAS]
    command += ["--only", *(contender for contender in contenders if contender not in _EXTRAS)]
    found = trainboost(*command)
    (OUTPUT / f"{name}.json").write_text(found)
    print(table(results := json.loads(found)), flush=True)
    return compare({key: row for key, row in results["contenders"].items() if "error" not in row}, has_one_loss)


def compare(rows: dict[str, dict[str, Any]], has_one_loss: bool) -> bool:
    """Print the default's speed and loss against each other contender's."""
    if (ours := rows.pop(_OURS, None)) is None:
        return True
    agree = True
    for name, row in rows.items():
        gain = ours["tokens_per_second"] / row["tokens_per_second"]
        difference = (ours["loss"] - row["loss"]) / (abs(row["loss"]) or 1)  # an online method's may be 0
        bound = _LOSS_BOUNDS["float32" if ours["precision"] == row["precision"] == "float32" else "mixed"]
        is_apart = has_one_loss and not abs(difference) <= bound
        excess = f", which is MORE THAN {bound:.1%}" if is_apart else ""
        print(f"Against {name}: {gain:.2f}x (inverse {1 / gain:.2f}), loss {difference:+.3%}{excess}", flush=True)
        agree &= not is_apart
    return agree


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data that docs/benchmarks.md describes")
    parser.add_argument("--only", nargs="+", choices=[*_OTHERS, *RACES], default=[*_OTHERS, *RACES])
    parser.add_argument("--rounds", type=int, help="for the `bench` races and `unsloth` (default: their own)")
    flags = parser.parse_args()
    if not (flags.folder / "instructions.jsonl").is_file():
        parser.error(f"{flags.folder.resolve()} has no instructions.jsonl. docs/benchmarks.md describes the data.")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.prefix, 'oracles/llama.cpp/bin')}"  # `export` runs its programs
    derive_data(flags.folder / "instructions.jsonl")
    if {*JOBS, "learning"} & {*flags.only}:
        derive_method_data(flags.folder)
    apart = []
    for name in flags.only:
        if name == "unsloth" and flags.rounds:
            race_unsloth(flags.folder, flags.rounds)
        elif name in _OTHERS:
            _OTHERS[name](flags.folder)
        elif not race(name, flags.folder, flags.rounds):
            apart.append(name)
    if apart:
        sys.exit(f"The contenders' losses differ in: {', '.join(apart)}")


if __name__ == "__main__":
    main()
