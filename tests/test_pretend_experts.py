"""The experts' launches and waits on a simulated GPU. It shows nothing of their speed."""

import pytest
import torch
from op_cases.moe import CASES
from op_cases.peft import random_codebook, stack_of

from trainboost_devtools.pretend_gpu import counting
from trainboost_kit.testing.cases import Maker, check_case, run_both_ways
from trainboost_moe.ops import dispatch
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import SWIGLU
from trainboost_moe.ops.passes import ExpertProjection

pytestmark = pytest.mark.filterwarnings("error:.*first-use check")

CLAMPED_LORA = CASES[3]  # with biases


def packed_layer(experts, dense=False):
    """Forward and backward of NF4 experts with biases and LoRA."""
    torch.manual_seed(0)
    make = Maker(torch.float32, "cuda")
    inputs = CLAMPED_LORA.inputs(make, 7, experts, 2, 32, 16)
    stacks = [
        stack_of([random_codebook(make, *sides, 32, 32) for _ in range(experts)]) for sides in ((32, 32), (32, 16))
    ]
    inputs[3], inputs[7] = (stack.dequantize(torch.float32) if dense else stack for stack in stacks)

    def layer(x, indices, weights, *parts):
        return run_experts(x, indices, weights, ExpertProjection(*parts[:4]), ExpertProjection(*parts[4:]), SWIGLU)[0]

    return lambda: run_both_ways(layer, inputs)


@pytest.mark.pretend_gpu(triton="stub")
def test_packed_experts_never_wait_and_their_launches_dont_grow_with_their_number():
    launches = []
    for experts in (3, 24):
        (step := packed_layer(experts))()
        with counting() as counts:
            step()
        assert counts.waits == []
        launches.append((counts.launches, counts.triton.total()))
    assert launches[0] == launches[1]
    assert launches[0][1] == 21  # 17 with dense weights, and one to decode for each of four products


@pytest.mark.pretend_gpu
def test_packed_experts_that_are_decoded_a_few_at_a_time_equal_dense_ones(monkeypatch):
    monkeypatch.setenv("TRAINBOOST_BACKEND", "reference")
    expected = packed_layer(3, dense=True)()
    monkeypatch.setenv("TRAINBOOST_BACKEND", "triton")
    monkeypatch.setattr(dispatch, "DECODED_BYTES", 2 * 32 * 32 * 4)  # two of gate_up's experts, and all of down's
    torch.testing.assert_close(packed_layer(3)(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.pretend_gpu(capability=75)
@pytest.mark.slow
def test_a_t4_gets_cublas_and_waits_once_for_each_layer(monkeypatch):
    monkeypatch.setattr(dispatch, "DECODED_BYTES", 2 * 32 * 32 * 4)
    for case in CASES[:4]:
        check_case(case, case.awkward_shapes[0], torch.float16, "cuda")
    expected, step = packed_layer(5, dense=True)(), packed_layer(5)
    step()
    with counting() as counts:
        found = step()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(counts.waits) == 1
    assert dispatch.REPORTED.backend == "cublas"
    assert not any("grouped" in name or "product" in name for name in counts.triton)
