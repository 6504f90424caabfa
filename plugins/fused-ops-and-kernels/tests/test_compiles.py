"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import pkgutil
from importlib import import_module

import pytest
import torch

from trainboost.testing.cases import Maker
from trainboost_fused_ops import kernels
from trainboost_fused_ops.cases import CASES, PATCHING

pytest.importorskip("triton")
from trainboost.testing.compiling import compile_launches
from trainboost.testing.dry_run import dry_run
from trainboost.testing.full_size import llama_3_8b_step


@pytest.fixture(scope="module")
def launches():
    """Those of a real LoRA step, with and without dropout, and of each op at that model's shapes."""
    steps = [llama_3_8b_step(PATCHING, layers=2, dropout=dropout) for dropout in (0, 0.1)]
    with dry_run() as ops:
        for case in CASES:
            inputs = case.inputs(Maker(torch.bfloat16), *case.model_shape)
            outputs = case.op(*inputs)
            outputs = [outputs] if torch.is_tensor(outputs) else outputs
            torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return [launch for run in (*steps, ops) for launch in run.launches]


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942", pytest.param("sm100", marks=pytest.mark.slow)])
def test_no_spills_wide_loads_and_tensor_cores(launches, target):
    compiled = compile_launches(launches, target)
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    modules = [import_module(f"{kernels.__name__}.{found.name}") for found in pkgutil.iter_modules(kernels.__path__)]
    written = {f"{module.__name__}.{name}" for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {kernel.name for kernel in compiled} == written
    assert {kernel.name for kernel in compiled if kernel.uses_tensor_cores} == {
        name for name in written if "thin" in name
    }
