"""The proof kit must catch the faults that it claims to."""

import dataclasses

import pytest
import torch

from trainboost_kit.testing.cases import Case, check_case
from trainboost_kit.testing.parity import assert_parity

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.runtime.errors import InterpreterError  # noqa: E402

from trainboost_devtools.compiling import compile_launches  # noqa: E402
from trainboost_devtools.dry_run import dry_run  # noqa: E402
from trainboost_devtools.tensor_memory import MemoryTracker  # noqa: E402
from trainboost_kit.testing.interpreter import interpreted  # noqa: E402


@triton.jit
def arithmetic(out, x, y, N: tl.constexpr):
    lane = tl.arange(0, N)
    tl.store(out + lane, tl.load(x + lane).to(tl.bfloat16) * tl.load(y + lane) + 0.3)


@triton.jit
def product(out, x, y, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + tile, tl.dot(tl.load(x + tile), tl.load(y + tile)))


@triton.jit
def total(out, x, stride, count, N: tl.constexpr, MASKED: tl.constexpr):
    lane = tl.arange(0, N)
    tl.store(out, tl.sum(tl.load(x + lane * stride, lane < count if MASKED else None).to(tl.float32)))


@triton.jit
def hoard(out, x, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), values / tl.sum(values))


@triton.jit
def looped(out, x, y, stride, depth, N: tl.constexpr):
    lane, total = tl.arange(0, N), tl.zeros((N, N), tl.float32)
    for start in range(0, depth, N):
        left = tl.load(x + lane[:, None] * depth + start + lane[None, :])
        right = tl.load(y + lane[None, :] * depth + (start + lane[:, None]) * stride)
        total = tl.dot(left, right, total)
    tl.store(out + lane[:, None] * N + lane[None, :], total)


@triton.jit
def annotated(out, x, y, stride: int, depth: int, N: tl.constexpr):
    looped(out, x, y, stride, depth, N)


def test_bfloat16_agrees_with_torch():
    torch.manual_seed(0)
    x, y = torch.randn(256), torch.randn(256).bfloat16()
    out, matrix = torch.empty_like(y), torch.empty(16, 16)
    with interpreted() as launches:
        arithmetic[(1,)](out, x, y, N=256)
        product[(1,)](matrix, y, y, N=16)
    assert torch.equal(out, x.bfloat16() * y + torch.tensor(0.3).bfloat16())
    torch.testing.assert_close(matrix, y.view(16, 16).float() @ y.view(16, 16).float())
    assert launches.total() == 2


def test_a_lane_past_the_end_is_caught():
    with interpreted(), pytest.raises(InterpreterError, match="outside the kernel's tensors"):
        total[(1,)](torch.empty(1), torch.ones(16)[:7], 1, 7, N=8, MASKED=False)


def test_a_missing_other_shows():
    out = torch.empty(1)
    with interpreted():
        total[(1,)](out, torch.ones(7), 1, 7, N=8, MASKED=True)
    assert out.isnan().all()


def test_a_32_bit_offset_that_wraps_is_caught():
    untouched = torch.empty(2**31 + 1, dtype=torch.int8)
    with interpreted(), pytest.raises(InterpreterError, match="outside the kernel's tensors"):
        total[(1,)](torch.empty(1), untouched, 2**30, 3, N=4, MASKED=True)


@pytest.mark.parametrize("target", ["sm80", "gfx942"])
@pytest.mark.slow_where(target="gfx942")
def test_spills_narrow_loads_and_idle_tensor_cores_are_caught(target):
    with dry_run() as run:
        x = torch.empty(1 << 16)
        total[(1,)](x, x, 3, 7, N=1024, MASKED=False)
        hoard[(1,)](x, x, N=16384 if target == "sm80" else 65536, num_warps=1)
        product[(1,)](x, x.bfloat16(), x.bfloat16(), N=64)
    strided, spilling, sound = compile_launches(run.launches, target)
    assert "no 128-bit loads" in strided.problems()[0]
    assert "spills registers" in spilling.problems()[0]
    assert sound.problems() == []
    assert "tensor cores" in dataclasses.replace(sound, uses_tensor_cores=False).problems()[0]
    assert not strided.uses_tensor_cores


@pytest.mark.parametrize("target", ["sm90", "sm86", "gfx942"])
@pytest.mark.slow_where(target="sm86")
@pytest.mark.slow_where(target="gfx942")
def test_one_narrow_operand_and_a_loop_that_waits_are_caught(target):
    with dry_run(target) as run:
        x = torch.empty(1 << 16, dtype=torch.bfloat16)
        for kernel, stages in ((looped, 2), (annotated, 2), (looped, 1)):
            kernel[(1,)](x, x, x, 1, 1024, N=64, num_stages=stages)
    sound, narrow, waiting = compile_launches(run.launches, target)
    assert sound.problems() == []
    assert narrow.has_wide_loads
    assert len(narrow.narrow_loads) == 1
    assert "narrow loads at test_triton_proof.py:" in narrow.problems()[0]
    if target != "gfx942":  # which has no asynchronous copies
        assert narrow.waiting_loads == narrow.narrow_loads
        assert len(waiting.waiting_loads) == 2
        assert "doesn't pipeline" in waiting.problems()[0]


@pytest.mark.slow
def test_a_t4_gets_no_tensor_cores_from_triton():
    with dry_run("sm75") as run:
        product[(1,)](*[torch.empty(1 << 16, dtype=torch.float16)] * 3, N=32)
    assert "doesn't use tensor cores" in compile_launches(run.launches, "sm75")[0].problems()[-1]


def test_a_dry_run_counts_the_bytes_of_a_real_run():
    def step():
        weight = torch.randn(64, 64, requires_grad=True)
        (torch.randn(100, 64) @ weight).tanh().sum().backward()

    with MemoryTracker() as real:
        step()
    with dry_run() as dry:
        step()
    assert dry.peak_bytes == real.peak_bytes > 3 * 100 * 64 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_two_percent_off_fails_a_case(dtype):
    def skewed(x):
        return x.sin() + 0.02 * (x.sin() - x.sin().detach())

    case = Case("sine", skewed, torch.sin, lambda make, size: (make(size),), [], ())
    with pytest.raises(AssertionError, match="result 1"):
        check_case(case, (64,), dtype)


@pytest.mark.parametrize("ours", [{"a": torch.full((3,), 1.001)}, {"a": torch.full((3,), torch.nan)}, {}])
def test_parity_refuses_a_wrong_or_missing_tensor(ours):
    with pytest.raises(AssertionError, match="a differs"):
        assert_parity(ours, {"a": torch.ones(3)})


def test_parity_refuses_to_compare_zeros():
    with pytest.raises(AssertionError):
        assert_parity({"a": torch.zeros(3)}, {"a": torch.zeros(3)})
