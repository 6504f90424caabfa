"""How long each command takes to its first word and to its end, and the longest that it says nothing.

    python benchmarks/commands.py
    python benchmarks/commands.py --rows 200000 --only dpo-large
    python benchmarks/commands.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct --only merge export shard

The rows are made up, and no earlier run has cached them. Output goes to a pipe, as to a log.
Run it on an idle machine.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from running import MODEL

_WORDS = "the a of to and in is that for it with as was on be at by this river seven market yellow quickly 12 407"
_COMMAND = "-m trainboost_cli"
_JOB = "--model {model} --use_peft --per_device_train_batch_size 2 --max_steps 1"
_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ONLINE = "--num_generations 2 --max_completion_length 2"
_SCRIPT = (
    "from datasets import load_dataset; from peft import LoraConfig; from trl import SFTConfig, SFTTrainer; "
    "import trainboost; rows = load_dataset('json', data_files='sft-small.jsonl')['train']; "
    "args = SFTConfig('script', use_cpu=True, bf16=False); "
    "trainer = SFTTrainer('{model}', args, train_dataset=rows, peft_config=LoraConfig())"
)
_LARGE = {
    "sft": "sft-large.jsonl",
    "dpo": "pairs-large.jsonl",
    "kto": "pairs-large.jsonl",
    "reward": "pairs-large.jsonl",
    "classify": "classes-large.jsonl",
    "grpo": f"sft-large.jsonl {_ONLINE} --reward_funcs trainboost_cli.run.comparison.varied_reward",
    "distillation": f"sft-large.jsonl --max_completion_length 2 --teacher_model_name_or_path {_TEACHER}",
}
CASES = {
    "import": "-c 'import trainboost'",
    "help": f"{_COMMAND} sft --help",
    "misspelt-flag": f"{_COMMAND} sft {_JOB} --data sft-small.jsonl --lerning_rate 1",
    "missing-file": f"{_COMMAND} sft {_JOB} --data absent.jsonl",
    "plugins": f"{_COMMAND} plugins",
    "plan": f"{_COMMAND} plan {_JOB} --data sft-small.jsonl",
    "verify": f"{_COMMAND} verify {_JOB} --data sft-small.jsonl",
    "sft": f"{_COMMAND} sft {_JOB} --data sft-small.jsonl --eval_fraction 0.1 --output run",
    "resume": f"{_COMMAND} sft {_JOB} --data sft-small.jsonl --eval_fraction 0.1 --output run "
    "--max_steps 2 --resume_from_checkpoint",
    "generate": f"{_COMMAND} generate --model run --prompt Hello --max_new_tokens 1",
    "merge": f"{_COMMAND} merge --model run --output merged",
    "export": f"{_COMMAND} export --model run --output shipped/tuned.gguf --quant Q8_0",
    "shard": f"{_COMMAND} shard --model {{model}} --output shards",
    "quantize": f"{_COMMAND} quantize --model {{model}} --data sft-small.jsonl --output gptq "
    "--samples 2 --eval_samples 1 --max_length 64 --group_size 64",
    "script": f'-c "{_SCRIPT}"',
    "script-boosted": f'-c "{_SCRIPT}; trainboost.boost(trainer)"',
    **{f"{name}-large": f"{_COMMAND} {name} {_JOB} --output {name} --data {data}" for name, data in _LARGE.items()},
}
_NEED_A_RUN = {"resume", "generate", "merge", "export"}
_REFUSED = {"misspelt-flag", "missing-file"}
_ON_REQUEST = {"quantize", "kto-large", "reward-large", "grpo-large", "distillation-large", "classify-large"}


def write_rows(folder: Path, size: str, count: int) -> None:
    rng = random.Random(0)

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(rng.choices(_WORDS.split(), k=rng.randrange(5, 40)))}]

    kinds = {
        "sft": lambda: {"prompt": turn("user"), "completion": turn("assistant")},
        "pairs": lambda: {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")},
        "classes": lambda: {"text": turn("user")[0]["content"], "label": rng.choice(["yes", "no"])},
    }
    for kind, make in kinds.items():
        with (folder / f"{kind}-{size}.jsonl").open("w") as file:
            file.writelines(json.dumps(make()) + "\n" for _ in range(count))


def measure(name: str, model: str, folder: Path) -> str:
    """A row of the table."""
    command = [sys.executable, *shlex.split(CASES[name].format(model=model))]
    variables = {"HF_DATASETS_CACHE": str(folder / f"cache-{name}"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    times, output = [time.perf_counter()], b""
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables, **pipes) as process:
        assert process.stdout
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            times.append(time.perf_counter())
            output += chunk
        _, status, usage = os.wait4(process.pid, 0)
    times.append(time.perf_counter())
    if bool(status) != (name in _REFUSED):
        sys.exit(f"{name} failed:\n{output.decode()}")
    first = f"{times[1] - times[0]:.1f}" if output else ""
    silence = max(later - earlier for earlier, later in pairwise(times))
    figures = silence, times[-1] - times[0], usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    return " | ".join([f"| {name}", first, *(f"{each:.1f}" for each in figures)]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a hub name, or an absolute path")
    parser.add_argument("--rows", type=int, default=20_000, help="in the large files (default: 20,000)")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES.keys() - _ON_REQUEST, metavar="NAME",
                        help=f"of {', '.join(CASES)} (default: all but {', '.join(sorted(_ON_REQUEST))})")  # fmt: skip
    flags = parser.parse_args()
    chosen = {*flags.only, *(["sft"] if _NEED_A_RUN.intersection(flags.only) else [])}
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder), "small", 40)
        write_rows(Path(folder), "large", flags.rows)
        print("| | First word, s | Longest silence, s | End, s | CPU, s | Peak memory, GB |\n|---|---|---|---|---|---|")
        for name in filter(chosen.__contains__, CASES):
            print(measure(name, flags.model, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
