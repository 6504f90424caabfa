"""What quantising costs and loses, and what an adapter on 4-bit weights learns."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from running import MODEL, OUTPUT, trainboost
from trainboost import AccelerationFramework
from trainboost_peft.quantizing.perplexity import perplexity
from trainboost_peft.quantizing.text import read_windows

_HELD_OUT_ROWS = 64


def race_quantizers(folder: Path) -> None:
    """4 bits, groups of 64, asymmetric, act-order. Ours also leaves the checkpoint that the 4-bit race trains on."""
    texts = folder / "wikitext2-valid.txt", folder / "wikitext2-test.txt"
    shutil.rmtree(OUTPUT / "gptq", ignore_errors=True)
    files = "--data", texts[0], "--eval_data", texts[1], "--output", OUTPUT / "gptq"
    print(trainboost("quantize", "--model", MODEL, *files, "--group_size", 64, "--samples", 32), flush=True)

    tokenizer, cpu = AutoTokenizer.from_pretrained(MODEL), torch.device("cpu")
    calibration, held_out = (
        torch.tensor(read_windows(path, tokenizer, 512, count)) for path, count in zip(texts, (32, 16), strict=True)
    )
    print(f"Rounding to nearest: perplexity {perplexity(_rounded(MODEL, 64), held_out, cpu):.2f}", flush=True)
    model, start = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), time.perf_counter()
    _run_auto_gptq(model, calibration)
    print(f"auto-gptq: {time.perf_counter() - start:.0f} s, perplexity {perplexity(model, held_out, cpu):.2f}")


@torch.no_grad()
def _run_auto_gptq(model: Any, windows: torch.Tensor) -> None:
    """Its quantiser at its quickest: one pass over a block for all its statistics, and no packing."""
    sys.path.append(str(Path(sys.prefix, "oracles/auto_gptq")))
    from auto_gptq.quantization import GPTQ

    hiddens = [model.model.embed_tokens(batch) for batch in windows.split(2)]
    angles = model.model.rotary_emb(hiddens[0], torch.arange(windows.shape[1])[None])
    for block in model.model.layers:
        solvers = {layer: GPTQ(layer) for layer in block.modules() if isinstance(layer, torch.nn.Linear)}
        hooks = [
            layer.register_forward_hook(lambda _, args, out, solver=solver: solver.add_batch(args[0], out))
            for layer, solver in solvers.items()
        ]
        for hidden in hiddens:
            block(hidden, position_embeddings=angles)
        for hook, solver in zip(hooks, solvers.values(), strict=True):
            hook.remove()
            solver.quantizer.configure(4, perchannel=True, sym=False)
            with mock.patch.object(torch.cuda, "synchronize"):
                solver.fasterquant(group_size=64, actorder=True)
        hiddens = [block(hidden, position_embeddings=angles) for hidden in hiddens]


def _rounded(name: str, group_size: int) -> Any:
    section = {"auto_gptq": {"from_quantized": False, "group_size": group_size}}
    return AccelerationFramework({"plugins": {"peft": {"quantization": section}}}).model_loader(name)


def train_and_merge(folder: Path) -> None:
    lines = (folder / "gsm8k-test.jsonl").read_text().splitlines()[:_HELD_OUT_ROWS]
    (OUTPUT / "gsm8k-held-out.jsonl").write_text("\n".join(lines))
    adapter, merged = OUTPUT / "gsm8k-adapter", OUTPUT / "gsm8k-merged"
    files = "--data", folder / "gsm8k-train.jsonl", "--eval_data", OUTPUT / "gsm8k-held-out.jsonl", "--output", adapter
    flags = "--load_in_4bit --activation_checkpointing false --max_steps 20 --learning_rate 5e-4 --disable_tqdm true"
    print(trainboost("train", "--config", "benchmarks/reference.yaml", *files, *flags.split()), flush=True)
    shutil.rmtree(merged, ignore_errors=True)
    print(trainboost("merge", "--model", adapter, "--output", merged), flush=True)
    print(f"The merged model in stock transformers: held-out loss {_answer_loss(merged, lines):.3f}", flush=True)


@torch.no_grad()
def _answer_loss(folder: Path, lines: list[str]) -> float:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )
    losses = []
    for row in map(json.loads, lines):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        tokens = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"])
        logits = model(tokens[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def tune_and_export() -> None:
    """What each kind of file keeps of the tutorial's adapter. It needs llama.cpp on the PATH."""
    flags = "--data examples/commits/export.csv --use_peft --lora_target_modules all-linear --learning_rate 1e-3"
    flags += " --per_device_train_batch_size 4 --num_train_epochs 3 --eval_fraction 0.1"
    prompt = "Write a commit subject. I fixed a typo in the help text."
    with tempfile.TemporaryDirectory() as folder:
        trainboost("train", "--model", MODEL, *flags.split(), "--output", run := Path(folder, "run"))
        for kind in ("F16", "Q8_0", "Q4_K_M"):
            output = Path(folder, f"{kind}.gguf")
            print(trainboost("export", "--model", run, "--output", output, "--quant", kind, "--prompt", prompt))
