"""Layer streaming against the resident model and AirLLM. Each contender runs in a process of its own. Linux only.

python benchmarks/streaming.py generate | train | wide [contender ...]
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from running import OUTPUT

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FOLDER = OUTPUT / "streaming"
AIRLLM = Path(sys.prefix, "oracles", "airllm")

_KERNELS: dict[str, Any] = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
_LLAMA_2_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}

CONTENDERS = {
    "generate": ["resident", "streamed", "streamed-bfloat16", "streamed-cold", "streamed-16-prompts", "airllm"],
    "train": ["resident", "streamed", "resident-fused", "streamed-fused", "streamed-fused-bfloat16"],
    "wide": ["2-layers", "4-layers"],
}


def generate(contender: str) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import cached_file

    weights = Path(cached_file(MODEL, "model.safetensors"))
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids, peak = inputs["input_ids"].repeat(16 if "16-prompts" in contender else 1, 1), _start_measuring()
    if contender == "airllm":
        sys.path.insert(0, str(AIRLLM))
        from airllm import AutoModel

        shards = {"layer_shards_saving_path": str(FOLDER / "airllm")}
        model = AutoModel.from_pretrained(str(weights.parent), device="cpu", dtype=torch.float32, **shards)
    elif contender == "resident":
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    else:
        model = _framework("600MiB").model_loader(MODEL, dtype=_dtype(contender))
    tokens = 4 if contender in ("airllm", "streamed-cold") else 12
    return _decode(model, ids, tokens, weights if "cold" in contender else None) | peak()


def wide(contender: str) -> dict[str, Any]:
    import torch

    peak = _start_measuring()
    model = _framework("2GiB").model_loader(str(FOLDER / contender), dtype=torch.float32)
    return _decode(model, torch.arange(100, 132)[None], 4) | peak()


def train(contender: str) -> dict[str, Any]:
    """A short step to warm up, then a timed one on 1,024 random tokens. AdamW, and rank 16 on every linear layer."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from trainboost import keep_freed_memory

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    peak, is_streamed = _start_measuring(), "streamed" in contender
    budget = "1.5GiB" if "fused" in contender else "2GiB"  # TRL's own head takes over half of that
    framework = _framework(budget if is_streamed else None, _KERNELS if "fused" in contender else {})
    if not is_streamed:
        keep_freed_memory()  # its fastest allocator
    model = (framework.model_loader if is_streamed else AutoModelForCausalLM.from_pretrained)(
        MODEL, dtype=_dtype(contender)
    )
    settings: dict[str, Any] = {
        "max_steps": 2,
        "per_device_train_batch_size": 1,
        "max_length": 1024,
        "logging_steps": 1,
    }
    settings |= {"train_sampling_strategy": "sequential"}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = SFTConfig(
        str(FOLDER), activation_checkpointing=True, use_cpu=True, bf16="bfloat16" in contender, **settings, **quiet
    )
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if framework:
        model, (adapter,) = framework.augmentation(model, args, modifiable_args=(adapter,))
    rows = torch.randint(100, 40_000, (2, 1024), generator=torch.Generator().manual_seed(0)).tolist()
    rows[0] = rows[0][:64]
    data, tokenizer = Dataset.from_dict({"input_ids": rows}), AutoTokenizer.from_pretrained(MODEL)
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, peft_config=adapter)
    trainer.add_callback(Clock())
    if framework:
        framework.prepare(trainer)
    trainer.train()
    last = trainer.state.log_history[1]
    return {
        "tokens/s": round(1024 / (ends[1] - ends[0]), 2),
        "loss": last["loss"],
        "grad norm": last["grad_norm"],
    } | peak()


def _dtype(contender: str) -> str:
    return "bfloat16" if "bfloat16" in contender else "float32"


def _framework(budget: str | None, others: dict[str, Any] | None = None) -> Any:
    from trainboost import AccelerationFramework

    sections = (others or {}) | ({"layer_streaming": {"memory_budget": budget}} if budget else {})
    return AccelerationFramework({"plugins": {"training": sections}}) if sections else None


def _decode(model: Any, ids: Any, tokens: int, evicted: Path | None = None) -> dict[str, Any]:
    """The median time between tokens, which leaves out the prompt. `evicted` leaves the page cache before each."""
    gaps, from_disk, clock = [], [], time.perf_counter()

    def tick(ids: Any, scores: Any) -> Any:
        nonlocal clock
        gaps.append(time.perf_counter() - clock)
        from_disk.append(_proc("io", "read_bytes"))
        if evicted:
            with evicted.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        clock = time.perf_counter()
        return scores

    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "use_cache": True}
    out = model.generate(ids, attention_mask=ids.new_ones(ids.shape), logits_processor=[tick], **options)
    return {
        "s/token": round(statistics.median(gaps[1:]), 3),
        "MiB/token from disk": (from_disk[-1] - from_disk[0]) // (tokens - 1) >> 20,
        "tokens": out[0, ids.shape[1] :].tolist(),
    }


def _proc(file: str, field: str) -> int:
    return int(re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


def _start_measuring() -> Callable[[], dict[str, int]]:
    """The idle process has imported its libraries, and holds no model."""
    import trainboost_streaming.plugin  # noqa: F401

    idle = _proc("status", "VmRSS") // 1024
    return lambda: {"idle MiB": idle, "peak MiB above idle": _proc("status", "VmHWM") // 1024 - idle}


def _write_wide_checkpoint(folder: Path, layers: int) -> None:
    """Random bfloat16 weights, a file for each tensor."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=32000, num_hidden_layers=layers, **_LLAMA_2_70B)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}
    torch.manual_seed(0)
    noise = torch.empty(max(shape.numel() for shape in shapes.values()) + len(shapes), dtype=torch.bfloat16)
    noise.uniform_(-0.02, 0.02)
    for shift, (key, shape) in enumerate(shapes.items()):
        values = noise[shift : shift + shape.numel()].view(shape) + (len(shape) == 1)
        save_file({key: values}, folder / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=CONTENDERS)
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--in_process", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.contenders) - set(CONTENDERS[flags.race]):
        parser.error(f"{min(unknown)} is not among {', '.join(CONTENDERS[flags.race])}")
    if flags.in_process:
        race = {"generate": generate, "train": train, "wide": wide}[flags.race]
        print(f"\n{json.dumps(race(flags.contenders[0]))}")
        return
    _race(flags.race, flags.contenders or CONTENDERS[flags.race])


def race_streaming() -> None:
    for race, contenders in CONTENDERS.items():
        _race(race, contenders)


def _race(race: str, contenders: list[str]) -> None:
    for contender in contenders:
        try:
            if race == "wide":
                _write_wide_checkpoint(FOLDER / contender, int(contender[0]))
            command = [sys.executable, __file__, race, contender, "--in_process"]
            done = subprocess.run(command, capture_output=True, text=True)
        finally:
            shutil.rmtree(FOLDER / contender, ignore_errors=True)
        if done.returncode:
            sys.exit(done.stderr)
        print(f"{race}, {contender}: {done.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
