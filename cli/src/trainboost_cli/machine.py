"""The device, its best dtype, and its memory."""

import os
import platform
import re
import sys
from pathlib import Path

import psutil
import torch

from trainboost import ConfigurationError
from trainboost_kit.kernels import cpu

_DTYPE_VARIABLE = "TRAINBOOST_CPU_DTYPE"


def pick_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def default_dtype(device: str, in_torch: bool = False) -> str:
    """The dtype that trains fastest on this device: with the kit's products, or `in_torch` with torch's own."""
    if device == "cpu":
        if not (chosen := os.environ.get(_DTYPE_VARIABLE)):
            is_fast = cpu.has_bfloat16() or (not in_torch and cpu.bfloat16_method() == "int16")
            return "bfloat16" if is_fast else "float32"
        if chosen not in ("float32", "bfloat16"):
            raise ConfigurationError(f"{_DTYPE_VARIABLE} is '{chosen}'. Set it to float32 or bfloat16, or unset it.")
        return chosen
    if device != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    instructions = torch.backends.cpu.get_cpu_capability()
    if cpu.has_bfloat16():
        instructions += " with bfloat16"
    return f"{name} CPU ({instructions}), {torch.get_num_threads()} threads"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def held_memory(device: torch.device) -> int:
    """Bytes: what tensors hold on a GPU, or the process's resident size elsewhere."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that tensors held on a GPU, or the process's peak resident size elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would start from the peak of the process that launched this one.
    if sys.platform == "linux" and (kibibytes := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return int(kibibytes[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
