"""The gates on torch's CPU products."""

import threading
from collections import deque

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainboost_kit.kernels import cpu, few_rows, int16
from trainboost_kit.patching import emulation
from trainboost_kit.patching.emulation import avoid_emulation
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.products import emulated_products

attention = functional.scaled_dot_product_attention
CASES = {
    "linear": (functional.linear, (2, 5, 16), (7, 16), (7,)),
    "one row": (functional.linear, (1, 1, 16), (7, 16), (7,)),
    "scaled": (lambda *args: torch.addmm(*args, beta=0.5, alpha=2), (5, 7), (5, 16), (16, 7)),
    "column bias": (torch.addmm, (5, 1), (5, 16), (16, 7)),
    "in place": (lambda total, *args: total.clone().addmm_(*args), (5, 7), (5, 16), (16, 7)),
    "small batches": (lambda *args: torch.einsum("bik,bjk->bij", *args), (3, 5, 16), (3, 4, 16)),
    "large batches": (torch.matmul, (2, 2, 512), (2, 512, 512)),
    "baddbmm": (torch.baddbmm, (3, 1, 4), (3, 5, 16), (3, 16, 4)),
    "convolution": (functional.conv2d, (2, 3, 8, 8), (4, 3, 3, 3), (4,)),
    "depthwise": (lambda *args: functional.conv1d(*args, padding=3, groups=4), (2, 4, 9), (4, 1, 4)),
    "attention": (lambda *args: attention(*args, is_causal=True), *[(2, 2, 9, 8)] * 3),
    "masked": (lambda *args: attention(*args, attn_mask=torch.ones(9, 9).triu() > 0), *[(2, 2, 9, 8)] * 3),
}


@pytest.fixture(autouse=True)
def without_bfloat16():
    with cpu.use_method("int16" if int16.is_available() else "float32"):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_against_float64(case, dtype):
    function, *shapes = CASES[case]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    exact = function(*wide)
    upstream = torch.randn(exact.shape).to(dtype)
    with emulated_products() as stocks:
        stock = function(*inputs)
    with emulated_products() as emulated:
        with avoid_emulation():
            out = function(*inputs)
        found = out, *torch.autograd.grad(out, inputs, upstream)
    assert stocks
    assert emulated == []
    assert (out.dtype, out.stride()) == (stock.dtype, stock.stride())
    for ours, expected in zip(found, (exact, *torch.autograd.grad(exact, wide, upstream.double())), strict=True):
        assert relative_error(ours, expected) < torch.finfo(dtype).eps


def test_outs_empty_operands_and_errors_are_as_in_stock():
    x, out = torch.ones(3, 4, dtype=torch.bfloat16), torch.empty(0, dtype=torch.bfloat16)
    with avoid_emulation():
        assert torch.mm(x, x.t(), out=out) is out
        assert out.tolist() == [[4] * 3] * 3
        assert (x[:, :0] @ x.t()[:0]).tolist() == [[0] * 3] * 3
        assert (x[:0] @ x.t()).shape == (0, 3)
        with pytest.raises(RuntimeError, match="same dtype"):
            x @ x.t().float()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
        with pytest.raises(RuntimeError):
            out[:1].addmm_(x, x.t())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_few_rows_read_the_weight_as_it_is_stored(monkeypatch, dtype):
    x, weight = torch.ones(2, 16, dtype=dtype), torch.ones(7, 16, dtype=dtype)
    with torch.no_grad(), avoid_emulation():
        if not few_rows.has_few_rows(x.float()):
            pytest.skip("the kernel isn't built")
        monkeypatch.delattr(emulation, "matmul")
        assert functional.linear(x, weight).tolist() == [[16] * 7] * 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_long_recomputation_does_not_crowd_out_its_forward(monkeypatch, is_reentrant):
    monkeypatch.setattr(emulation._SCOPE, "nodes", deque(maxlen=4))
    x = weight = torch.eye(8, dtype=torch.bfloat16, requires_grad=True)
    with emulated_products() as emulated:
        with avoid_emulation():
            for _ in range(2):
                x = checkpoint(lambda x: x @ weight @ weight @ weight @ weight, x, use_reentrant=is_reentrant)
        x.sum().backward()
    assert emulated == []


def test_a_second_derivative():
    x = torch.full((2, 2), 2.0, dtype=torch.bfloat16, requires_grad=True)
    with emulated_products() as emulated:
        with avoid_emulation():
            total = (x @ x).sum()
        torch.autograd.grad(total, x, create_graph=True)[0].sum().backward()
    assert emulated == []
    assert x.grad.tolist() == [[4, 4], [4, 4]]


def test_a_scope_is_its_threads_and_ends_with_an_error(monkeypatch):
    x, calls = torch.ones(2, 2, dtype=torch.bfloat16), []
    monkeypatch.setattr(emulation, "matmul", lambda left, right, bias: calls.append(1) or left.clone())

    def fail():
        with avoid_emulation():
            (thread := threading.Thread(target=lambda: x @ x)).start()
            thread.join()
            with avoid_emulation():
                assert not calls
            x @ x
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    x @ x
    assert calls == [1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code(backend):
    x, weight = (torch.randn(32, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    compiled = torch.compile(lambda: (x @ weight).relu().sum(), backend=backend, fullgraph=True)
    with avoid_emulation():
        compiled().backward()
        with emulated_products() as emulated:
            compiled().backward()
    assert emulated == []
