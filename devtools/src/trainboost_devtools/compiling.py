"""Compiles recorded Triton launches for real GPUs, with no GPU, and reads the machine code for known faults."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from trainboost_devtools.dry_run import SHARED_BYTES, Launch
from trainboost_devtools.loads import main_loads

TARGETS = {
    "sm75": GPUTarget("cuda", 75, 32),
    "sm80": GPUTarget("cuda", 80, 32),
    "sm86": GPUTarget("cuda", 86, 32),
    "sm89": GPUTarget("cuda", 89, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_WITHOUT_ASYNC_COPIES = ("sm75", "gfx942")


@dataclass(frozen=True)
class Compiled:
    name: str
    target: str
    registers: int
    spilled: int
    shared_bytes: int
    has_wide_loads: bool
    matrix_dtypes: frozenset[str]
    """What its `tl.dot` calls multiply. With none, it is a streaming kernel."""
    uses_tensor_cores: bool
    narrow_loads: tuple[str, ...] = ()
    """The source lines that load a large tile in pieces of under 128 bits."""
    waiting_loads: tuple[str, ...] = ()
    """The source lines that load a product's operand in a loop, and not ahead of its use."""

    def problems(self) -> list[str]:
        """Exact float32 products have no tensor-core instruction."""
        faults = {
            "spills registers": self.spilled > 0,
            "needs more shared memory than there is": self.shared_bytes > SHARED_BYTES[self.target],
            "has no 128-bit loads": not self.has_wide_loads,
            f"has narrow loads at {', '.join(self.narrow_loads)}": bool(self.narrow_loads),
            f"doesn't pipeline the loads at {', '.join(self.waiting_loads)}": bool(self.waiting_loads),
            "doesn't use tensor cores": bool(self.matrix_dtypes - {"f32"}) and not self.uses_tensor_cores,
        }
        return [f"{self.name} on {self.target} {fault}" for fault, present in faults.items() if present]


def compile_launches(launches: Iterable[Launch], target: str) -> list[Compiled]:
    """One entry for each distinct specialisation that Triton makes of these launches.

    Launchers choose by the GPU, so record them under `dry_run(target)`.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton keeps one kernel cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    found = {}
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        for launch in dict.fromkeys(launches):
            kernel = launch.kernel.run(*launch.args, grid=(1,), warmup=True, **dict(launch.kwargs))
            if kernel.hash not in found:
                name = f"{launch.kernel.fn.__module__}.{launch.kernel.fn.__name__}"
                found[kernel.hash] = _inspect(kernel, name, target)
    return list(found.values())


def _inspect(kernel: Any, name: str, target: str) -> Compiled:
    if target.startswith("gfx"):
        code = kernel.asm["amdgcn"]
        registers, spills = r"\.vgpr_count:\s+(\d+)", r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s+(\d+)"
        wide_load, tensor_core = r"(global|buffer)_load_dwordx4", r"v_mfma"
    else:
        code = _disassemble(kernel.asm["cubin"])
        registers, spills = r"REG:(\d+)", r"(?:STACK|LOCAL):(\d+)"
        wide_load, tensor_core = r"LDG(STS)?\.E\S*\.(128|256)", r"HMMA|HGMMA|UTCHMMA"
    assembly = kernel.asm["amdgcn" if target.startswith("gfx") else "ptx"]
    loads = main_loads(kernel.asm["ttir"], assembly, kernel.metadata.num_warps * TARGETS[target].warp_size)
    can_pipeline = target not in _WITHOUT_ASYNC_COPIES
    return Compiled(
        name,
        target,
        registers=int(re.findall(registers, code)[0]),
        spilled=max(map(int, re.findall(spills, code))),
        shared_bytes=kernel.metadata.shared,
        has_wide_loads=bool(re.search(wide_load, code)),
        matrix_dtypes=frozenset(re.findall(r"tt\.dot .*x(\w+)> \*", kernel.asm["ttir"])),
        uses_tensor_cores=bool(re.search(tensor_core, code)),
        narrow_loads=tuple(load.place for load in loads if not load.is_wide),
        waiting_loads=tuple(
            each.place for each in loads if can_pipeline and each.feeds_product_loop and not each.is_async
        ),
    )


def _disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        command = [str(tool), "--dump-resource-usage", "--dump-sass", str(path)]
        return subprocess.run(
            command, check=True, capture_output=True, text=True, env={"PATH": str(tool.parent)}
        ).stdout
