"""The int16 product against float64, on each instruction set that this CPU has."""

import itertools
import math
import random

import pytest
import torch

from trainboost_kit.kernels import cpu, int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.kernels.tensors import matmul

pytestmark = pytest.mark.skipif(not int16.instruction_sets(), reason="the kernel is for x86")
LAYOUTS = list(itertools.product([False, True], repeat=2))
BOUND = 3e-4  # of a row's norm; rounding to bfloat16 adds 17e-4


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv(cpu.METHOD_VARIABLE, "int16")
    torch.manual_seed(0)


@pytest.fixture(params=int16.instruction_sets())
def each_set(request, monkeypatch):
    monkeypatch.setattr(int16, "instruction_set", lambda: request.param)


def stored(matrix, transposed):
    return matrix.t().contiguous().t() if transposed else matrix


def product(left, right, layout=(False, False), bias=None, scale=1.0):
    """In float32, so that bfloat16's rounding hides nothing."""
    out = torch.full((len(left), right.shape[1]), math.nan)
    return matmul(stored(left.bfloat16(), layout[0]), stored(right, layout[1]), bias, out, scale)


def exact(left, right):
    return left.bfloat16().double() @ right.double()


def worst_row(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def test_any_shape_layout_and_addend(each_set):
    draw = random.Random(0)
    sizes = [1, 2, 5, 6, 7, 15, 16, 17, 31, 33, 95, 97, 129, 200]
    for _ in range(150):
        rows, depth, columns = draw.choice(sizes), draw.choice([*sizes, 640, 641, 1300]), draw.choice(sizes)
        left, right = torch.randn(rows, depth), torch.randn(depth, columns + 3)[:, :columns]
        right = right.to(draw.choice([torch.float32, torch.bfloat16]))
        bias = draw.choice([None, torch.randn(columns), torch.randn(rows, columns).bfloat16(), torch.randn(rows, 1)])
        found = product(left, right, draw.choice(LAYOUTS), bias, -0.5)
        expected = -0.5 * exact(left, right) + (0 if bias is None else bias)
        typical = left.norm() * right.float().norm() / math.sqrt(depth)
        assert (found - expected).norm() < 2 * BOUND * typical, (rows, depth, columns)
    assert int16.PRODUCT.last_backend == "native"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2300, 40, 40), (7, 9000, 70), (1000, 8192, 33), (40, 64, 3000)])
def test_large_products_accumulate_in_place(shape, layout):
    rows, depth, columns = shape
    left, right, total = torch.randn(rows, depth).bfloat16(), torch.randn(depth, columns), torch.randn(rows, columns)
    expected = exact(left, right) + total
    assert matmul(stored(left, layout[0]), stored(right, layout[1]), total, total) is total
    assert worst_row(total, expected) < 1.5 * BOUND


def test_it_writes_only_its_part_of_a_wider_result():
    left, right, wide = torch.randn(13, 50).bfloat16(), torch.randn(50, 21), torch.zeros(20, 40).bfloat16()
    expected = product(left, right).bfloat16()
    matmul(left, right, out=wide[2:15, 5:26])
    assert torch.equal(wide[2:15, 5:26], expected)
    assert wide.count_nonzero() == expected.count_nonzero()
    assert torch.equal(matmul(left, right, out=torch.empty(21, 13).bfloat16().t()), expected)
    assert torch.equal(matmul(left.repeat_interleave(2, 1)[:, ::2], right), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("depth", [1, 2, 3, 17, 640, 1281])
def test_aligned_values_do_not_overflow(each_set, depth, layout):
    """Equal lines meet the bound of Cauchy-Schwarz."""
    signs = torch.randn(depth).sign()
    lines = torch.stack([torch.ones(depth), -torch.ones(depth), signs, -signs, signs * (torch.arange(depth) < 2)])
    assert worst_row(product(lines, lines.t(), layout), exact(lines, lines.t())) < 1e-3


@pytest.mark.parametrize(
    ("left_size", "right_size"), [(1e-30, 1), (1, 1e-30), (1e-30, 1e30), (1e36, 1e-20), (1e17, 1e17)]
)
def test_sizes_across_the_range_of_floats(left_size, right_size):
    left, right = torch.randn(9, 200) * left_size, torch.randn(200, 40) * right_size
    assert worst_row(product(left, right), exact(left, right)) < 2 * BOUND


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("opposite", [1, 1e-4, 0], ids=["ordinary", "tiny", "zero"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_outlier_channels_leave_the_other_terms_precise(side, opposite, layout):
    left, right, channels = torch.randn(20, 700), torch.randn(700, 100), [3, 200, 699]
    left[:, channels] *= 20000 if side == "left" else opposite
    right[channels] *= opposite if side == "left" else 20000
    assert worst_row(product(left, right, layout), exact(left, right)) < BOUND


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_outlier_in_the_first_columns_leaves_the_other_columns_precise(layout):
    """As in a weight's gradient, where one token has a massive activation."""
    left, right = torch.randn(20, 600), torch.randn(600, 1536)
    right[0, 3] = 20000
    assert worst_row(product(left, right, layout)[:, 4:], exact(left, right)[:, 4:]) < 3 * BOUND


def test_terms_that_are_zero_only_in_the_first_columns_count():
    left, right = torch.randn(8, 300), torch.randn(300, 200)
    right[:150, :100] = 0
    assert worst_row(product(left, right), exact(left, right)) < BOUND


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(("side", "column"), [("left", 0), ("right", 3), ("right", 150)])
def test_nan_and_infinity_go_where_float32_sends_them(side, column, value, layout):
    left, right, bias = torch.randn(110, 700), torch.randn(700, 160), torch.randn(160)
    left[4, 650] = right[650, 7] = 0  # infinity times zero is NaN
    if side == "left":
        left[101, 650] = value
    else:
        right[650, column] = value
    expected = (exact(left, right) + bias).float()
    torch.testing.assert_close(product(left, right, layout, bias), expected, rtol=0, atol=0.05, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_of_both_sides_can_be_added(each_set, sign, layout):
    """A line's only value is scaled to its side's limit, and AVX2 adds it to the other side's next but one."""
    lone = sign * torch.eye(8)
    torch.testing.assert_close(product(lone, lone, layout), torch.eye(8))


def test_zeros_stay_zeros():
    assert not product(torch.zeros(7, 40), torch.randn(40, 9)).any()
    assert not product(torch.randn(7, 40), torch.zeros(40, 9)).any()
    assert not product(torch.randn(7, 0), torch.zeros(0, 9)).any()


def test_a_row_does_not_depend_on_other_rows_threads_or_instructions(monkeypatch):
    left, right, threads = torch.randn(200, 700), torch.randn(700, 70), torch.get_num_threads()
    expected = product(left, right)[100:103]
    left[:100] *= 1e4
    left[99, 5] = math.nan
    try:
        for name, count in itertools.product(int16.instruction_sets(), [1, 3, 8]):
            monkeypatch.setattr(int16, "instruction_set", lambda name=name: name)
            torch.set_num_threads(count)
            assert torch.equal(product(left, right)[100:103], expected)
            assert torch.equal(product(left[100:103], right), expected)
    finally:
        torch.set_num_threads(threads)


def test_the_reference_rounds_as_the_kernel_does():
    """With so few columns, the kernel measures them all, as the reference does."""
    left, right = torch.randn(30, 1280), torch.randn(1280, 32)
    found = product(left, right)
    with use_backend("reference"):
        expected = product(left, right)
    assert int16.PRODUCT.last_backend == "reference"
    assert (found - expected).norm() < 0.3 * (found - exact(left, right)).norm()


def test_torch_keeps_what_the_kernel_can_not_do():
    left, right = torch.randn(4, 8).bfloat16(), torch.randn(8, 3, requires_grad=True)
    matmul(left, right).sum().backward()
    torch.testing.assert_close(right.grad, left.float().sum(0)[:, None].expand(8, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul(left, torch.randn(9, 3))
    with pytest.raises(RuntimeError, match="single memory location"):
        matmul(left, right.detach(), out=torch.empty(3).expand(4, 3))
