"""Memory sizes: parsing and printing them, how much is free, and what the chunked heads use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ByteSize, TypeAdapter, ValidationError

from trainboost.errors import ConfigurationError

if TYPE_CHECKING:
    import torch

MIB = 1 << 20
FUSED_HEAD_BYTES = 256 * MIB
"""The logits that the fused head holds at a time."""
SCORE_BYTES = 16 * MIB
"""The scores that attention in blocks holds at a time."""
SLACK = {"cpu": 1.25, "gpu": 1.1}
"""The factor by which fragmentation raises the memory that tensors hold."""

# The files of a cgroup's limit and usage, by the controller's name. Version 2 has none.
_CGROUP_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}
_CACHED_FILES = ("active_file", "inactive_file")


class OverBudgetError(ConfigurationError, MemoryError):
    """A call would pass a budget that the user has set. A smaller one may not."""


def parse_size(text: str) -> int:
    """The bytes in a size such as 600MiB or 4GB. A bare number is refused, since its unit is ambiguous."""
    with suppress(ValidationError):
        if text.strip().lower().endswith("b") and (size := TypeAdapter(ByteSize).validate_python(text.strip())):
            return int(size)
    raise ValueError(f"'{text}' is not a size. Give a positive number and a unit, such as 600MiB or 4GB")


def check_size_or_auto(value: object) -> object:
    """Validates an option that takes a size or `auto`."""
    if value != "auto":
        parse_size(str(value))
    return value


def format_size(size: int) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    return f"{-(-size // MIB)}MiB"


def trainer_head_bytes(positions: int, vocabulary: int, has_softcap: bool = False) -> int:
    """The peak bytes of TRL's own head: a tile of logits, and the temporaries of its backward without Triton."""
    rows, columns = 4096, 32768
    return 4 * min(positions, rows) * (columns + (9 if has_softcap else 8) * min(vocabulary, columns))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed on any device, or a budget refused it."""
    words = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
    is_from_torch = isinstance(error, RuntimeError | OSError) and any(each in str(error).lower() for each in words)
    return is_from_torch or isinstance(error, MemoryError)


def free_memory(device: "torch.device") -> int:
    """Bytes that this process could still take on a `torch.device`. The limits of cgroups and of `ulimit` count too."""
    import psutil
    import torch

    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    process, rooms = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        rooms += _cgroup_rooms(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"), used.rss)
        limits = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
        rooms += [limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY]
    return max(0, min(rooms))


def usable_memory(device: "torch.device") -> int:
    """Bytes that this rank's tensors could still take: its share of the device, and what its allocator has cached."""
    import torch

    from trainboost_kit.host.buffers import idle_bytes

    if device.type == "cpu":
        return free_memory(device) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) + idle_bytes()
    free, total = torch.accelerator.get_memory_info(device)
    fraction = torch.cuda.get_per_process_memory_fraction(device.index) if device.type == "cuda" else 1
    most = min(free + torch.accelerator.memory_reserved(device), int(fraction * total))
    return most - torch.accelerator.memory_allocated(device)


def _cgroup_rooms(membership: Path, root: Path, resident: int) -> Iterator[int]:
    """What the process's cgroup has left, and each one above it. Cached files can be dropped, so they don't count."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / controller / each for each in (own, *own.parents)):
            limit, usage = (folder / name for name in _CGROUP_FILES[controller])
            with suppress(OSError, ValueError):  # a container hides its own path, and "max" means no limit
                facts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(facts.get(f"total_{name}", facts.get(name, 0))) for name in _CACHED_FILES)
                yield int(limit.read_text()) - max(resident, int(usage.read_text()) - cached)
