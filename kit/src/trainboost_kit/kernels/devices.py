"""The hardware behind a torch device, for choosing back ends and tiles. Each type of device registers a probe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True, eq=False)
class Hardware:
    """One device. Kernels cache their choices by this object's identity, so a new one makes them choose again."""

    architecture: str
    """Such as "sm90" or "gfx942". For a device with no probe it is the device's type, such as "cpu"."""
    shared_bytes: int = 0
    """The shared memory that one Triton program may use. It is zero where Triton can't run."""

    @property
    def is_cpu(self) -> bool:
        return self.architecture == "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.shared_bytes > 0

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def is_before_ampere(self) -> bool:
        """On such an NVIDIA GPU, for instance the T4, cuBLAS uses the tensor cores but Triton doesn't."""
        return self.architecture.startswith("sm") and int(self.architecture[2:]) < 80


def _probe_cuda(device: torch.device) -> Hardware:
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return Hardware(found.gcnArchName.partition(":")[0], 64 << 10)
    return Hardware(f"sm{found.major}{found.minor}", getattr(found, "shared_memory_per_block_optin", 48 << 10))


PROBES: dict[str, Callable[[torch.device], Hardware]] = {"cuda": _probe_cuda}
"""By device type."""


@cache
def describe(device: torch.device) -> Hardware:
    return PROBES[device.type](device) if device.type in PROBES else Hardware(device.type)
