"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import pytest
import torch

from trainboost.testing.cases import Maker
from trainboost_peft.cases import CASES

pytest.importorskip("triton")
from trainboost.testing.compiling import compile_launches
from trainboost.testing.dry_run import dry_run


@pytest.fixture(scope="module")
def run():
    with dry_run() as run:
        for case in CASES:
            case.op(*case.inputs(Maker(torch.bfloat16), *case.model_shape)).sum().backward()
    return run


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942", pytest.param("sm100", marks=pytest.mark.slow)])
@pytest.mark.slow_where(target="sm80")
@pytest.mark.slow_where(target="gfx942")
def test_no_spills_wide_loads_and_tensor_cores(run, target):
    compiled = compile_launches(run.launches, target)
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    assert {(*kernel.name.split(".")[2:], kernel.uses_tensor_cores) for kernel in compiled} == {
        (layout, f"_{job}_kernel", job == "multiply")
        for layout in ("gptq", "codebook")
        for job in ("dequantize", "multiply")
    }
