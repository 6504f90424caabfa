"""What bfloat16 costs in accuracy on real models: the whole gradient's error, and the held-out loss after training."""

import argparse
import gc
import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer

from trainboost import AccelerationFramework
from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
from trainboost_cli.run.building import build_trainer
from trainboost_kit.kernels import cpu
from trainboost_kit.patching.emulation import avoid_emulation

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
_ROW_TOKENS, _GRADIENT_ROWS, _HELD_OUT_ROWS, _SEEDS = 80, 16, 40, (0, 1, 2)
_JOB = "--use_peft --lora_r 16 --lora_dropout 0 --lora_target_modules all-linear --learning_rate 5e-4"
_JOB += " --per_device_train_batch_size 1 --activation_checkpointing false"


def cut_rows(name: str, text: str, rows: int, length: int) -> Tensor:
    tokens = AutoTokenizer.from_pretrained(name)(text[: 8 * rows * length], verbose=False).input_ids
    return torch.tensor(tokens[: rows * length]).view(rows, length)


def gradient_errors(name: str, text: str, is_full: bool = False) -> dict[str, float]:
    """Against stock in float64. Weights are held as the commands hold them: in 16 bits only if they are frozen.

    One batch's error varies by a tenth, so this sums several. torch's emulation would take many minutes for those, so
    without bfloat16 instructions stock's products are widened. That rounds as the instructions do.
    """
    batches = cut_rows(name, text, _GRADIENT_ROWS, _ROW_TOKENS).split(2)
    exact, held = _gradient(name, batches, is_full, torch.float64), torch.float32 if is_full else torch.bfloat16
    with cpu.use_method("native" if cpu.has_bfloat16() else "float32"), avoid_emulation():
        stock = _gradient(name, batches, is_full, held).dist(exact)
    ours = _gradient(name, batches, is_full, held, is_boosted=True).dist(exact)
    return {"stock": float(stock / exact.norm()), "trainboost": float(ours / exact.norm())}


def _gradient(
    name: str, batches: Sequence[Tensor], is_full: bool, dtype: torch.dtype, is_boosted: bool = False
) -> Tensor:
    gc.collect()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    if not is_full:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        generator = torch.Generator().manual_seed(0)
        for key, weight in model.named_parameters():
            if weight.requires_grad:  # a zero B would leave A no gradient
                size = 0.005 if "lora_B" in key else weight.shape[1] ** -0.5
                weight.data.copy_(size * torch.randn(weight.shape, generator=generator))
    if is_boosted:
        model, _ = AccelerationFramework.from_defaults(model.config).augmentation(model)
    for tokens in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float64):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.requires_grad])


def compare_training(name: str, folder: Path, steps: int) -> None:
    """bfloat16 repeats the float32 run whose loss is the median, so that only its arithmetic differs.

    Its adapter is scored twice: in bfloat16, as its run would, and in float32, which leaves only what it learned.
    """
    with tempfile.TemporaryDirectory() as scratch:
        for part, rows in (("valid", steps), ("test", _HELD_OUT_ROWS)):
            cut = cut_rows(name, (folder / f"wikitext2-{part}.txt").read_text(), rows, _ROW_TOKENS).tolist()
            Path(scratch, f"{part}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in cut))
        build = partial(_build, name, scratch, steps)
        print(f"Before training: held-out loss {build('float32', 0).evaluate()['eval_loss']:.4f}", flush=True)
        losses = {seed: _train(build("float32", seed)) for seed in _SEEDS}
        least, median, most = sorted(losses, key=losses.__getitem__)
        scores = {"bfloat16": _train(narrow := build("bfloat16", median))}
        wide = build("float32", median)
        set_peft_model_state_dict(wide.model, get_peft_model_state_dict(narrow.model))
        scores["float32"] = wide.evaluate()["eval_loss"]
    for dtype, loss in scores.items():
        verdict = "within" if losses[least] <= loss <= losses[most] else "OUTSIDE"
        print(
            f"Trained in bfloat16 ({cpu.bfloat16_method()}) and scored in {dtype}: {loss:.4f}, which is "
            f"{loss - losses[median]:+.4f} from its seed's, and {verdict} the range of float32's seeds"
        )


def _build(name: str, scratch: str, steps: int, dtype: str, seed: int) -> Trainer:
    gc.collect()
    flags = f"{_JOB} --dtype {dtype} --bf16 {dtype == 'bfloat16'} --seed {seed} --max_steps {steps}"
    values = read_values({"model_name_or_path": name, "dataset_name": f"{scratch}/valid.jsonl"}, flags.split())
    job = make_job(values | LEAVE_NO_TRACE, eval_data=f"{scratch}/test.jsonl", output_dir=scratch)
    trainer, _ = build_trainer(job)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _train(trainer: Trainer) -> float:
    trainer.train()
    loss, args = trainer.evaluate()["eval_loss"], trainer.args
    print(f"{trainer.model.dtype}, seed {args.seed}: held-out loss {loss:.4f} after {args.max_steps} steps", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gradient", "training"])
    parser.add_argument("folder", type=Path, help="holds WikiText-2, as docs/benchmarks.md describes")
    parser.add_argument("--models", nargs="+", default=MODELS, help="`training` takes the first")
    parser.add_argument("--full", action="store_true", help="the gradient of full fine-tuning, and not of LoRA")
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()
    if flags.part == "training":
        compare_training(flags.models[0], flags.folder, flags.steps)
        return
    for name in flags.models:
        errors = gradient_errors(name, (flags.folder / "wikitext2-test.txt").read_text(), flags.full)
        print(
            f"{name}: the gradient's error against float64 is {errors['stock']:.4f} in stock bfloat16, "
            f"and {errors['trainboost']:.4f} in trainboost's ({cpu.bfloat16_method()})",
            flush=True,
        )


if __name__ == "__main__":
    main()
