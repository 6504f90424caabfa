"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import pytest
import torch
from op_cases.peft import CASES, random_blocks, random_codebook, random_fp8, random_gptq, stack_of

from trainboost_kit.testing.cases import Maker

pytest.importorskip("triton")
from trainboost_devtools.compiling import compile_launches
from trainboost_devtools.dry_run import dry_run

EXPERTS = {
    "gptq": lambda make: [random_gptq(make, 768, 2048, 4, 128, "exact", False)],
    "codebook": lambda make: [random_codebook(make, 768, 2048, 64, 256)],
    "fp8": lambda make: [random_fp8(make, 768, 2048, (128, 128))],
    "blocks": lambda make: [random_blocks(make, 768, 2048, kind) for kind in ("MXFP4", "Q6_K")],
}


def launches_on(target, name):
    """Of the format's linear layers, and of its stacks of experts."""
    make = Maker(torch.float16 if target == "sm75" else torch.bfloat16)
    cases = [case for case in CASES if case.inputs(make, *case.awkward_shapes[0])[1].name == name]
    with dry_run(target) as linear:
        for case in cases:
            case.op(*case.inputs(make, *case.model_shape)).sum().backward()
    with dry_run(target) as stacks:
        for expert in EXPERTS[name](make):
            stack_of([expert] * 2).dequantize(make.dtype, offsets=torch.arange(3, dtype=torch.int32))
    return linear.launches, stacks.launches


@pytest.mark.parametrize(
    "target",
    [
        "sm90",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm75", "sm80", "sm86", "sm89", "sm100", "gfx942")),
    ],
)
@pytest.mark.parametrize("name", EXPERTS)
def test_no_spills_wide_loads_and_tensor_cores(target, name):
    linear, stacks = (compile_launches(launches, target) for launches in launches_on(target, name))
    problems = [problem for kernel in linear + stacks for problem in kernel.problems()]
    # ggml's blocks lie at any even address, and Triton pipelines only wide loads.
    assert [problem for problem in problems if name != "blocks" or "loads" not in problem] == []
    dequantizing, multiplying = ("_dequantize_kernel", False), ("_multiply_kernel", True)
    found = [{(each.name.split(".")[-1], each.uses_tensor_cores) for each in kernels} for kernels in (linear, stacks)]
    assert found == [{dequantizing} if target == "sm75" else {dequantizing, multiplying}, {dequantizing}]
