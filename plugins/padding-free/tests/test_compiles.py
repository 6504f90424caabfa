"""The kernels compile well for real GPUs. This says nothing of their speed, or of what the machine code computes."""

import numpy as np
import pytest
import torch
from op_cases.padding_free import CASES

from trainboost_kit.testing.cases import Maker
from trainboost_padding_free.ops.prefix_cache import PrefixCache
from trainboost_padding_free.settings import Settings

pytest.importorskip("triton")
from trainboost_devtools.compiling import TARGETS, compile_launches
from trainboost_devtools.dry_run import SHARED_BYTES, dry_run

NAMED = {case.name: case for case in CASES}


def launches(name, target, dtype, *shapes):
    case = NAMED[name]
    with dry_run(target) as run:
        for shape in shapes or [case.model_shape]:
            out = case.op(*case.inputs(Maker(dtype), *shape))
            out.backward(torch.empty_like(out))
    return run.launches


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "sm75"])
@pytest.mark.parametrize("name", ["attention_by_triton", "attention_with_sinks", "attention_wide_heads"])
@pytest.mark.slow
def test_no_spills_wide_pipelined_loads_and_tensor_cores(name, target):
    compiled = compile_launches(launches(name, target, torch.bfloat16), target)
    assert [problem for kernel in compiled for problem in kernel.problems()] == []
    assert [kernel.uses_tensor_cores for kernel in compiled] == [True, True, True, False]


def test_lengths_make_no_new_binaries():
    shapes = [(tokens, 4, 2, 64) for tokens in (9, 256, 1001, 4096)]
    compiled = compile_launches(launches("attention_with_sinks", "sm90", torch.bfloat16, *shapes), "sm90")
    assert [kernel.problems() for kernel in compiled] == [[]] * 4


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm75", torch.float16), ("sm75", torch.float32), ("sm86", torch.float32)]
)
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.slow
def test_without_tensor_cores_they_fit(target, dtype, width):
    """A product then holds a whole head in registers, and wide ones spill."""
    for kernel in compile_launches(launches("attention_capped", target, dtype, (512, 8, 4, width)), target):
        assert kernel.shared_bytes <= SHARED_BYTES[target]
        assert kernel.spilled == 0 or width > 64


@pytest.mark.parametrize(
    "target", [each if each == "sm90" else pytest.param(each, marks=pytest.mark.slow) for each in TARGETS]
)
def test_decoding_compiles_once_for_every_step(target):
    dtype = torch.float16 if target == "sm75" else torch.bfloat16
    with dry_run(target) as run, torch.no_grad():
        cache = PrefixCache([np.arange(300)] * 8, 100)
        cache.admit([tuple(torch.empty(2, 300, 8 * 128, dtype=dtype))], dict.fromkeys(range(8), np.arange(300)), [])
        for _ in range(18):
            cache.start_step(torch.device("cpu"))
            cache.attend(*(torch.empty(8, heads, 1, 128, dtype=dtype) for heads in (32, 8, 8)), Settings(0.1))
    parts, join = compile_launches(run.launches, target)
    on_a_t4 = [f"{parts.name} on sm75 doesn't use tensor cores"]  # Triton has none for it
    assert (parts.problems(), join.problems()) == (on_a_t4 if target == "sm75" else [], [])
