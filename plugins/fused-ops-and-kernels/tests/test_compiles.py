"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from op_cases.fused_ops import CASES, PATCHING

from trainboost_fused_ops import kernels
from trainboost_kit.testing.cases import Maker

pytest.importorskip("triton")
from trainboost_devtools.compiling import TARGETS, compile_launches
from trainboost_devtools.dry_run import dry_run
from trainboost_devtools.full_size import llama_3_8b_step
from trainboost_fused_ops.kernels import lora_products

RECURRENT = ("scan", "convolution", "gated_norm")


@cache
def step_launches(dropout):
    return llama_3_8b_step(PATCHING, layers=2, dropout=dropout).launches


def op_launches(target, dtype, is_recurrent=False):
    with dry_run(target) as run:
        for case in (each for each in CASES if ("recurrent" in each.name) == is_recurrent):
            outputs = case.op(*case.inputs(Maker(dtype), *case.model_shape))
            outputs = [outputs] if torch.is_tensor(outputs) else outputs
            torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])
    return run.launches


def written_kernels(is_recurrent=False):
    modules = [import_module(f"{kernels.__name__}.{found.name}") for found in pkgutil.iter_modules(kernels.__path__)]
    modules = [each for each in modules if each.__name__.endswith(RECURRENT) == is_recurrent]
    return {f"{module.__name__}.{name}" for module in modules for name in vars(module) if name.endswith("_kernel")}


def known_problems(target):
    """From Ampere to Hopper, Triton prefetches eight numbers at a time, which of a dropout mask is 64 bits."""
    lines = Path(lora_products.__file__).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "tl.load(mask" in text)
    problem = f"{lora_products.__name__}._weight_grad_kernel on {target} has narrow loads at lora_products.py:{line}"
    return {problem} if target in ("sm80", "sm86", "sm89", "sm90") else set()


def checked(launches, target):
    compiled = compile_launches(launches, target)
    assert {problem for kernel in compiled for problem in kernel.problems()} <= known_problems(target)
    multiplying = {kernel.name for kernel in compiled if "lora_products" in kernel.name or "lora_mlp" in kernel.name}
    assert {kernel.name for kernel in compiled if kernel.uses_tensor_cores} == multiplying
    return {kernel.name for kernel in compiled}


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.slow_where(target="gfx942")
def test_a_lora_step_compiles_well(target):
    expected = {name for name in written_kernels() if "gated" not in name and "divergence" not in name}
    assert checked(step_launches(0), target) == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in TARGETS if name != "sm75"])
def test_every_op_compiles_well(target):
    launches = [*step_launches(0), *step_launches(0.1), *op_launches(target, torch.bfloat16)]
    assert checked(launches, target) == written_kernels()


@pytest.mark.slow
def test_a_t4_leaves_the_products_to_cublas():
    expected = {name for name in written_kernels() if "lora_products" not in name and "lora_mlp" not in name}
    assert checked(op_launches("sm75", torch.float16), "sm75") == expected


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_recurrent_kernels_compile_well(target):
    """A chunk waits for the state of the last, so the scan's loads aren't pipelined."""
    compiled = compile_launches(
        op_launches(target, torch.float16 if target == "sm75" else torch.bfloat16, True), target
    )
    assert {kernel.name for kernel in compiled} == written_kernels(is_recurrent=True)
    assert [each for kernel in compiled for each in kernel.problems() if "pipeline" not in each] == []
