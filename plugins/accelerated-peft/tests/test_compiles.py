"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import pytest
import torch

from trainboost_kit.testing.cases import Maker
from trainboost_peft.cases import CASES, random_blocks, random_codebook, random_gptq, stack_of

pytest.importorskip("triton")
from trainboost_devtools.compiling import compile_launches
from trainboost_devtools.dry_run import dry_run


def launches_on(target):
    make = Maker(torch.float16 if target == "sm75" else torch.bfloat16)
    with dry_run(target) as run:
        for case in CASES:
            case.op(*case.inputs(make, *case.model_shape)).sum().backward()
        for expert in (random_codebook(make, 768, 2048, 64, 256), random_gptq(make, 768, 2048, 4, 128, "exact", False)):
            stack_of([expert] * 2).decode(slice(None), make.dtype, torch.arange(3, dtype=torch.int32))
        for kind in ("MXFP4", "FP8", "Q6_K"):
            stack = stack_of([random_blocks(make, 768, 2048, kind)] * 2)
            stack.decode(slice(None), make.dtype, torch.arange(3, dtype=torch.int32))
    return run.launches


@pytest.mark.parametrize(
    "target",
    [
        "sm90",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm75", "sm80", "sm86", "sm89", "sm100", "gfx942")),
    ],
)
def test_no_spills_wide_loads_and_tensor_cores(target):
    compiled = compile_launches(launches_on(target), target)
    blocks = [kernel for kernel in compiled if ".blocks." in kernel.name]
    # ggml's blocks lie at any even address, and Triton pipelines only wide loads.
    assert [each for kernel in blocks for each in kernel.problems() if "loads" not in each] == []
    assert {kernel.uses_tensor_cores for kernel in blocks} == {False, target != "sm75"}
    compiled = [kernel for kernel in compiled if kernel not in blocks]
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    assert {(*kernel.name.split(".")[2:], kernel.uses_tensor_cores) for kernel in compiled} == {
        (layout, f"_{job}_kernel", job == "multiply")
        for layout in ("gptq", "codebook")
        for job in ("dequantize", "stack", "multiply")
        if (job, target) != ("multiply", "sm75")
    }
