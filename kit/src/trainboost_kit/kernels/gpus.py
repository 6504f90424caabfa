"""What a launcher needs to know of a GPU to choose its tiles."""

from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    architecture: str
    """Such as "sm90" or "gfx942"."""
    shared_bytes: int
    """The shared memory that one program may use."""

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


@cache
def describe(device: torch.device) -> Gpu:
    """Call it as `gpus.describe`, so that a dry run can play another GPU. Triton's interpreter counts as an H100."""
    if device.type != "cuda":
        return Gpu("sm90", 227 << 10)
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return Gpu(found.gcnArchName.partition(":")[0], 64 << 10)
    return Gpu(f"sm{found.major}{found.minor}", getattr(found, "shared_memory_per_block_optin", 48 << 10))
