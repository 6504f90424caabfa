"""On the simulated GPU, where Triton specialises launches as it does on a real one."""

import pytest
import torch

from trainboost_kit.kernels.backends import Kernel, Triton

tl = pytest.importorskip("triton.language")
from trainboost_kit.kernels.launching import cdiv, jit  # noqa: E402

LAUNCHED_ROWS = []


@jit("count")
def _double_kernel(out, x, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, FACTOR * tl.load(x + index, index < count, other=0), index < count)


def double(x, factor_of_large_tiles):
    """As in real launchers, many rows select another tile."""
    LAUNCHED_ROWS.append(len(x))
    out, (factor, block) = torch.empty_like(x), (factor_of_large_tiles, 1024) if len(x) > 100 else (2, 64)
    _double_kernel[(cdiv(x.numel(), block),)](out, x, x.numel(), factor, block)
    return out


@pytest.fixture
def kernel():
    return Kernel(lambda x, unused: 2 * x, Triton(double), rows={0: 0})


def test_a_grid_beyond_cudas_limits_is_refused_without_a_gpu():
    from trainboost_kit.testing.interpreter import interpreted

    with interpreted(), pytest.raises(ValueError, match="can't launch a grid"):
        _double_kernel[1, 65_536](torch.empty(1), torch.ones(1), 1, 2, 1)


def launched_by(kernel, x, factor=2):
    LAUNCHED_ROWS.clear()
    assert kernel(x, factor).eq(2).all()
    return LAUNCHED_ROWS


@pytest.mark.pretend_gpu
def test_each_binary_is_checked_once(kernel):
    ones = torch.ones(1000, 4, device="cuda")
    assert launched_by(kernel, ones[:50]) == [37, 50]
    assert launched_by(kernel, ones[:64]) == [64], "a new length is no new binary"
    assert launched_by(kernel, ones[:500]) == [500, 37, 500], "few rows don't reach this one, so all are checked"
    assert launched_by(kernel, ones[:600]) == [600]
    assert launched_by(kernel, ones.view(-1)[1:201].view(50, 4)) == [50, 37], "an odd address is another binary"
    assert kernel.last_backend == "triton"


@pytest.mark.pretend_gpu
def test_a_fault_in_a_later_binary_is_found_before_it_runs(kernel):
    ones = torch.ones(500, 4, device="cuda")
    launched_by(kernel, ones[:50], 3)
    with pytest.warns(UserWarning, match="failed its first-use check"):
        launched_by(kernel, ones, 3)
    assert launched_by(kernel, ones, 3) == []
    assert kernel.last_backend == "reference"
    assert launched_by(kernel, ones, 2), "the kernel's other binaries still run"
    assert kernel.last_backend == "triton"
