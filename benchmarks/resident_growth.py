"""How far a script's resident size grows while it trains under an activation budget, with no allocator setting."""

import argparse
import re
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from running import MODEL
from trainboost import boost
from trainboost_kit.host.memory import format_size, parse_size


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="300MiB")
    parser.add_argument("--tokens", type=int, nargs="+", default=[6144, 6144], help="the length of each step's row")
    flags = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    rows = [{"input_ids": torch.randint(model.config.vocab_size, (length,)).tolist()} for length in flags.tokens]
    adapters = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    kernels: dict[str, object] = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
    with tempfile.TemporaryDirectory() as folder:
        job = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "max_length": None, "save_strategy": "no"}
        args = SFTConfig(folder, use_cpu=True, bf16=False, activation_checkpointing=False, report_to=[], **job)
        trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), peft_config=adapters)
        boost(trainer, {"plugins": {"training": {**kernels, "long_context": {"activation_budget": flags.budget}}}})
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _status("VmRSS")
        trainer.train()
    growth = _status("VmHWM") - before
    print(f"It grew by {format_size(growth)}, or {growth / parse_size(flags.budget):.2f} times the budget.")
    print(f"After training, {format_size(_status('VmRSS') - before)} of that is left.")


if __name__ == "__main__":
    main()
