"""The C++ products in bfloat16: integer dots for a few rows, and the int16 product for many."""

import ctypes
import mmap
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from op_cases.peft import random_blocks, random_codebook, random_fp8, random_gptq

from trainboost_kit.kernels import cpu, int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import Maker
from trainboost_peft import native
from trainboost_peft.ops.blocks import BLOCK_TYPES
from trainboost_peft.ops.linear import packed_linear

MAKE = Maker(torch.float32)
WEIGHTS = {
    **{
        kind: partial(
            random_blocks, MAKE, 70, 768 if kind.endswith("K") else 736, kind, is_reordered=kind in ("Q5_K", "Q4_1")
        )
        for kind in BLOCK_TYPES
    },
    "fp8": partial(random_fp8, MAKE, 70, 736, (16, 96)),
    "nf4": partial(random_codebook, MAKE, 70, 704, 64, 0),
    "nf4_nested": partial(random_codebook, MAKE, 70, 736, 128, 32),
    "nf4_ragged": partial(random_codebook, MAKE, 70, 715, 64, 0),
    "gptq4": partial(random_gptq, MAKE, 296, 736, 4, 64, "less_one_with_borrow", False),
    "gptq4_act_order": partial(random_gptq, MAKE, 296, 736, 4, 32, "less_one", True),
    "gptq3": partial(random_gptq, MAKE, 70, 715, 3, 128, "less_one", False),
    "gptq8": partial(random_gptq, MAKE, 72, 736, 8, 32, "exact", False),
}
each_format = pytest.mark.parametrize("kind", WEIGHTS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The names of the C functions that run."""
    names, call = [], native.LIBRARY.call
    monkeypatch.setattr(native.LIBRARY, "call", lambda name, *args: names.append(name) or call(name, *args))
    return names


def dense_of(weight):
    with use_backend("reference"):
        return weight.dequantize(torch.float32)


def row_errors(found, exact):
    return (found.double() - exact).norm(dim=1) / exact.norm(dim=1)


def before_an_unreadable_page(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    end = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + end), mmap.PAGESIZE, 0) == 0
    return pages[end - tensor.nbytes : end].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@each_format
@pytest.mark.parametrize("outlier", [100, 5000])
def test_few_rows_are_as_exact_as_their_rounded_result(kind, outlier, calls):
    weight = WEIGHTS[kind]()
    dense, bias = dense_of(weight).double(), torch.randn(weight.out_features).bfloat16()
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 17, 25, 32):
        x = torch.randn(rows, weight.in_features + 3)[:, 3:]
        x[::2, 100] *= outlier
        x = (x * torch.logspace(-3, 3, rows)[:, None]).bfloat16()
        exact = x.double() @ dense.t() + bias
        found = weight.matmul_t(x, bias)
        assert (row_errors(found, exact) <= 1.2 * row_errors(exact.bfloat16(), exact)).all(), rows
    assert (calls == [f"{weight.name}_multiply"] * 11) == weight.has_multiply_kernel


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("outlier", [250, 5000])
def test_an_outlier_that_no_weight_reads_costs_less_than_bfloat16_weights_would(rows, outlier):
    """The worst case for integers: it coarsens its run, and adds nothing to the result that could hide that."""
    weight, x = random_blocks(MAKE, 512, 2048, "Q8_0"), torch.randn(rows, 2048)
    weight.qweight[:, 2], x[:, 0] = 0, outlier
    exact = x.bfloat16().double() @ dense_of(weight).double().t()
    stock = (x.bfloat16().float() @ dense_of(weight).bfloat16().float().t()).bfloat16()
    assert row_errors(weight.matmul_t(x.bfloat16()), exact).mean() <= row_errors(stock, exact).mean()


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_0", "gptq4"])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_float32_result_is_never_rounded_to_bfloat16(kind, rows):
    weight = WEIGHTS[kind]()
    x, out = torch.randn(rows, weight.in_features).bfloat16(), torch.empty(rows, weight.out_features)
    assert row_errors(weight.matmul_t(x, None, out), x.double() @ dense_of(weight).double().t()).max() < 1e-4


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-30, -1.0, 1e30])
def test_the_largest_levels_dont_overflow_at_any_size(rows, size):
    weight, x = random_blocks(MAKE, 8, 256, "Q6_K"), torch.full((rows, 256), size).bfloat16()
    weight.qweight[:, :192], weight.qweight[:, 192:208] = 0, 128  # -32 times -128
    exact = x.double() @ dense_of(weight).double().t()
    torch.testing.assert_close(weight.matmul_t(x).double(), exact, rtol=2**-8, atol=1e-35)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "nf4", "gptq4"])
@pytest.mark.parametrize("rows", [3, 12])
def test_nan_and_infinity_reach_only_their_rows(kind, rows):
    weight = WEIGHTS[kind]()
    x = torch.randn(rows, weight.in_features).bfloat16()
    before = weight.matmul_t(x)
    x[0, 5], x[1, -1] = torch.nan, -torch.inf
    after = weight.matmul_t(x)
    assert not after[:2].isfinite().any()
    torch.testing.assert_close(after[2:], before[2:], rtol=2**-7, atol=2e-3)


@each_format
@pytest.mark.skipif(not int16.is_available(), reason="this CPU has no int16 kernel")
def test_many_rows_decode_into_the_int16_product(kind, calls):
    weight = WEIGHTS[kind]()
    dense, bias = dense_of(weight), torch.randn(weight.out_features).bfloat16()
    x = torch.randn(40, weight.in_features).bfloat16().requires_grad_()
    grad, total = torch.randn(40, weight.out_features).bfloat16(), torch.randn(x.shape)
    with cpu.use_method("int16"):
        for _ in range(3):  # the last replays a tape
            out = packed_linear(x, weight, bias)
            (grad_x,) = torch.autograd.grad(out, x, grad)
        wanted_total = int16.product(grad, dense, total, torch.empty_like(total))
        weight.matmul(grad, total)
    torch.testing.assert_close(out, int16.product(x.detach(), dense.t(), bias))
    torch.testing.assert_close(grad_x, int16.product(grad, dense))
    torch.testing.assert_close(total, wanted_total, rtol=1e-4, atol=1e-4)
    assert calls == [f"{weight.name}_int16_product"] * 7


@pytest.mark.skipif(not int16.is_available(), reason="this CPU has no int16 kernel")
@pytest.mark.parametrize("kind", ["Q5_0", "gptq"])
def test_threads_share_large_products_out_and_pass_nan_on(kind):
    sizes, threads = (MAKE, 1384, 1376), torch.get_num_threads()
    weight = random_gptq(*sizes, 4, 64, "exact", False) if kind == "gptq" else random_blocks(*sizes, kind)
    dense, x, grad = dense_of(weight), torch.randn(50, 1376).bfloat16(), torch.randn(50, 1384).bfloat16()
    x[40, 7] = grad[40, 7] = torch.nan
    torch.set_num_threads(3)
    try:
        with cpu.use_method("int16"):
            found = [weight.matmul_t(x[:rows]).float() for rows in (1, 16, 50)], weight.matmul(grad).float()
    finally:
        torch.set_num_threads(threads)
    wanted = [x[:rows].float() @ dense.t() for rows in (1, 16, 50)], grad.float() @ dense
    torch.testing.assert_close(found, wanted, rtol=2**-8, atol=3e-3, equal_nan=True)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "gptq", "gptq_act_order"])
def test_float32_stays_exact_when_the_offsets_of_positive_inputs_cancel(kind):
    if kind in BLOCK_TYPES:
        weight = random_blocks(MAKE, 64, 8192, kind)
        weight.qweight[:, 1 :: weight.block_bytes] &= 127  # scales of one sign, as Q8_0 files have
    else:
        weight = random_gptq(MAKE, 64, 8192, 4, 128, "exact", kind != "gptq")
        weight = weight._replace(qzeros=torch.full_like(weight.qzeros, 0x78787878), scales=weight.scales.abs())
    x = torch.rand(1, 8192)
    assert row_errors(weight.matmul_t(x), x.double() @ dense_of(weight).double().t()) < 5e-6


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("method", "features"), [("matmul_t", 736), ("matmul", 70)])
def test_fused_layers_cant_pass_the_kernels_rows_of_another_width(method, features, rows):
    with cpu.use_method("int16"), pytest.raises(ValueError, match=f"takes {features} features, not 1024"):
        getattr(WEIGHTS["Q4_0"](), method)(torch.zeros(rows, 1024).bfloat16())


@each_format
def test_nothing_reads_past_the_end_of_a_mapped_file(kind):
    weight = WEIGHTS[kind]()
    mapped = weight._make(map(before_an_unreadable_page, weight))
    assert torch.equal(mapped.dequantize(torch.float32), weight.dequantize(torch.float32))
    for rows, dtype in product((1, 3, 9), (torch.float32, torch.bfloat16)):
        x = torch.randn(rows, weight.in_features, dtype=dtype)
        torch.testing.assert_close(mapped.matmul_t(before_an_unreadable_page(x)), weight.matmul_t(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gptq_scales_are_read_in_their_own_dtype(dtype):
    weight = WEIGHTS["gptq3"]()
    weight = weight._replace(scales=weight.scales.to(dtype))
    assert torch.equal(weight.dequantize(torch.float32), dense_of(weight))


@pytest.mark.parametrize("rows", [1, 16, 32])
def test_float16_weights_are_not_rounded_to_bfloat16(rows):
    """1 + 2^-9 is 1 in bfloat16, which would make the product zero."""
    values = torch.tensor([1 + 2**-9, -1], dtype=torch.float16).repeat(8, 16)
    weight = random_blocks(MAKE, 8, 32, "F16")._replace(qweight=values.view(torch.uint8))
    assert weight.matmul_t(torch.ones(rows, 32).bfloat16()).unique().tolist() == [2**-5]


@pytest.mark.slow
def test_the_decoders_without_avx2():
    files = [Path(__file__).with_name(name) for name in ("test_blocks.py", "test_ops.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "native and (decode or reordered)", *files]
    variables = {**os.environ, "ATEN_CPU_CAPABILITY": "default", cpu.METHOD_VARIABLE: "float32"}
    subprocess.run(command, env=variables, check=True, timeout=600)
