"""Generates or trains on a streamed folder, and prints the peak resident size above the idle process."""

import re
import sys
from pathlib import Path

import torch
from trl import SFTTrainer  # noqa: F401  (the idle process has its libraries loaded)

import trainboost_streaming.plugin  # noqa: F401
from trainboost import AccelerationFramework
from trainboost_kit.testing.models import lora_config
from trainboost_kit.testing.parity import train_two_steps


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


folder, job, dtype, budget = sys.argv[1:]
config, idle = {"plugins": {"training": {"layer_streaming": {"memory_budget": budget}}}}, status("VmRSS")
if job == "generate":
    model = AccelerationFramework(config).model_loader(folder, dtype=getattr(torch, dtype))
    model.generate(torch.randint(2, 4000, (4, 60)), max_new_tokens=4)
else:
    rows = [{"input_ids": list(range(2, 66)), "labels": list(range(2, 66))}] * 4
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "optim": "adamw_torch"}
    options["bf16"] = dtype == "bfloat16"
    train_two_steps(Path(folder), rows, config, lora_config(), **options)
print(status("VmHWM") - idle)
