"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from op_cases.moe import CASES

from trainboost_kit.testing.cases import Maker

triton = pytest.importorskip("triton")
from trainboost_devtools.compiling import compile_launches  # noqa: E402
from trainboost_devtools.dry_run import dry_run  # noqa: E402

TARGETS = [
    "sm90",
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm80", "sm86", "sm89", "sm100", "gfx942")),
]
MIXTRAL_8X7B = (4096, 8, 2, 4096, 14336)
QWEN3_30B_A3B = (4096, 128, 8, 2048, 768)
NAMED = {case.name: case for case in CASES}
KERNELS = {"_sort_kernel", "_product_kernel", "_weight_grad_kernel", "_backward_kernel"}


def launches_of(name, shape, target="sm90", dtype=torch.bfloat16, **options):
    with dry_run(target) as run:
        NAMED[name].op(*NAMED[name].inputs(Maker(dtype), *shape, **options)).sum().backward()
    return run.launches


def check(launches, target):
    compiled = compile_launches(launches, target)
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    return {kernel.name.rpartition(".")[2] for kernel in compiled}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_at_mixtrals_and_qwen3s_shapes(target):
    launches = launches_of("experts", MIXTRAL_8X7B, target) + launches_of("expert_lora", QWEN3_30B_A3B, target)
    assert check(launches, target) == KERNELS


def test_a_t4_multiplies_in_cublas():
    launches = launches_of("expert_lora", (4096, 8, 2, 1024, 512), "sm75", torch.float16)
    assert check(launches, "sm75") == {"_forward_kernel", "_backward_kernel"}


@pytest.mark.slow
def test_other_lengths_need_no_other_binary():
    first, *others = (launches_of("expert_lora", (tokens, *QWEN3_30B_A3B[1:])) for tokens in (4096, 1, 333))
    assert len(compile_launches(sum(others, first), "sm90")) == len(compile_launches(first, "sm90"))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("experts", QWEN3_30B_A3B, torch.float32, {}),
        ("expert_lora", MIXTRAL_8X7B, torch.float16, {"rank": 8}),
        ("expert_lora", QWEN3_30B_A3B, torch.bfloat16, {"rank": 64}),
        ("experts_clamped", (4096, 32, 4, 2880, 2880), torch.bfloat16, {}),
        ("expert_lora_clamped", (4096, 32, 4, 2880, 2880), torch.bfloat16, {"rank": 16}),
    ],
    ids=["float32", "rank 8", "rank 64", "gpt-oss", "gpt-oss LoRA"],
)
def test_other_dtypes_ranks_and_gpt_oss(target, name, shape, dtype, options):
    assert check(launches_of(name, shape, target, dtype, **options), target) == KERNELS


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
    assert len(run.launches) == 14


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
