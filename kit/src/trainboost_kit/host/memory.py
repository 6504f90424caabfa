"""Memory sizes: parsing and printing them, how much is free, and what the chunked heads use."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ByteSize, TypeAdapter, ValidationError

if TYPE_CHECKING:
    import torch

MIB = 1 << 20
FUSED_HEAD_BYTES = 256 * MIB
"""The logits that the fused head holds at a time."""
SCORE_BYTES = 16 * MIB
"""The scores that attention in blocks holds at a time."""
SLACK = {"cpu": 1.25, "gpu": 1.1}
"""The factor by which fragmentation raises the memory that tensors hold."""


def parse_size(text: str) -> int:
    """The bytes in a size such as 600MiB or 4GB. A bare number is refused, since its unit is ambiguous."""
    with suppress(ValidationError):
        if text.strip().lower().endswith("b") and (size := TypeAdapter(ByteSize).validate_python(text.strip())):
            return int(size)
    raise ValueError(f"'{text}' is not a size. Give a positive number and a unit, such as 600MiB or 4GB")


def format_size(size: int) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    return f"{-(-size // MIB)}MiB"


def trainer_head_bytes(positions: int, vocabulary: int, has_softcap: bool = False) -> int:
    """The peak bytes of TRL's own head: a tile of logits, and the temporaries of its backward without Triton."""
    rows, columns = 4096, 32768
    return 4 * min(positions, rows) * (columns + (9 if has_softcap else 8) * min(vocabulary, columns))


def free_memory(device: "torch.device") -> int:
    """Bytes that this process could still take on a `torch.device`. A container's limit counts too."""
    import psutil
    import torch

    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    free = psutil.virtual_memory().available
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
