"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from trainboost.testing.cases import Maker
from trainboost_moe.cases import CASES, MIXTRAL_8X7B, QWEN3_30B_A3B

triton = pytest.importorskip("triton")
from trainboost.testing.compiling import compile_launches  # noqa: E402
from trainboost.testing.dry_run import dry_run  # noqa: E402

TARGETS = ["sm80", "sm90", "gfx942", pytest.param("sm100", marks=pytest.mark.slow)]
NAMED = {case.name: case for case in CASES}


def launches_of(name, shape, dtype=torch.bfloat16):
    with dry_run() as run:
        NAMED[name].op(*NAMED[name].inputs(Maker(dtype), *shape)).sum().backward()
    return run.launches


def check(launches, target):
    compiled = compile_launches(launches, target)
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    return {kernel.name.rpartition(".")[2] for kernel in compiled}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow_where(target="sm80")
@pytest.mark.slow_where(target="gfx942")
def test_at_mixtrals_and_qwen3s_shapes(target):
    launches = launches_of("experts", MIXTRAL_8X7B) + launches_of("expert_lora", QWEN3_30B_A3B)
    assert check(launches, target) == {"_product_kernel", "_outer_kernel", "_backward_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("experts", QWEN3_30B_A3B, torch.float32),
        ("expert_lora", MIXTRAL_8X7B, torch.float16),
        ("experts_clamped", (4096, 32, 4, 2880, 2880), torch.bfloat16),
    ],
    ids=str,
)
def test_other_dtypes_and_gpt_oss(target, name, shape, dtype):
    assert len(check(launches_of(name, shape, dtype), target)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_sparse_launches(target):
    launches = [each for each in launches_of("experts_sparse", (512, 8, 2, 4096, 14336)) if "stk" in str(each.kernel)]
    assert check(launches, target) == {"_sdd_kernel", "_dsd_kernel"}


def test_the_host_never_reads_the_routing(monkeypatch):
    inputs = NAMED["expert_lora"].inputs(Maker(torch.bfloat16), 64, 8, 2, 64, 32)
    with dry_run() as run:
        for name in ("tolist", "item", "__int__", "__bool__", "__index__", "cpu", "nonzero"):
            monkeypatch.setattr(torch.Tensor, name, None)
        NAMED["expert_lora"].op(*inputs).sum().backward()
        monkeypatch.undo()
    assert len(run.launches) == 13


def build_with_cuda(folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "TRAINBOOST_CUDA_ARCHITECTURES": "80-real;90", **variables}
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_routing_builds_loads_and_reports_that_there_is_no_gpu(tmp_path):
    done = build_with_cuda(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    library = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extract("trainboost_moe/cuda_kernels.so", tmp_path)
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--list-elf", library], text=True)
    assert "sm_80" in listing
    assert "sm_90" in listing
    call = "route(None, c.byref(c.c_int64()), None, None, None, c.c_int64(9), c.c_int64(4), None, c.c_int64(1))"
    program = f"import ctypes as c; assert c.CDLL({library!r}).{call} > 0"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_asking_for_cuda_without_nvcc_fails_clearly(tmp_path):
    done = build_with_cuda(tmp_path, CUDACXX=str(tmp_path / "absent"))
    assert done.returncode != 0
    assert "nvcc was not found" in " ".join((done.stdout + done.stderr).split())
