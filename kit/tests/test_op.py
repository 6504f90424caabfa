"""One definition gives the same results eagerly, under a dispatch mode and compiled."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainboost_kit.kernels.op import Op
from trainboost_kit.kernels.structures import decode, encode


@dataclass(frozen=True)
class Frozen:
    values: Tensor
    shift: int
    dtype: torch.dtype


class Layer(NamedTuple):
    frozen: Frozen
    gain: Tensor
    bias: Tensor | None
    scale: float


def plain(x, layers):
    for frozen, gain, bias, scale in layers:
        x = x + scale * gain * (frozen.values + frozen.shift).to(frozen.dtype) + (0 if bias is None else bias)
    return x.exp()


@Op
def _example(x, layers):
    out = plain(x, layers)
    return (out, out.sum()), (None, x)  # a saved tensor may be an argument


@_example.register_fake
def _(x):
    return (torch.empty_like(x), x.new_empty(())), (None, x)


@_example.register_backward
def _(grad, layers, output, saved, needs_layers, witness):
    assert saved[0] is None
    assert saved[1].shape == witness.shape
    grad = grad * output[0]
    found = [
        {"gain": grad.sum(0) * each.scale * (each.frozen.values + each.frozen.shift)}
        | ({"bias": grad.sum(0)} if needs.bias else {})
        for each, needs in zip(layers, needs_layers, strict=True)
    ]
    return {"x": grad, "layers": found}


@Op
def _scaled(x, factor):
    return x * factor


_scaled.register_fake(lambda x: torch.empty_like(x))
_scaled.register_composite_backward(lambda grad, factor: {"x": _scaled(grad, factor)})


def example(x, layers):
    out, total = _example(x, layers=layers, witness=x)
    assert not total.requires_grad
    return out


def problem(rows=3):
    x, gain, bias = (torch.randn(*shape, requires_grad=True) for shape in ((rows, 4), (4,), (4,)))
    frozen = Frozen(torch.arange(4), -2, torch.float32)
    return x, (Layer(frozen, gain, None, 0.5), Layer(frozen, gain, bias, 0.25))


def assert_like_plain(function, rows=3):
    x, layers = problem(rows)
    leaves = x, layers[1].gain, layers[1].bias
    ours, theirs = function(x, layers), plain(x, layers)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), leaves), torch.autograd.grad(theirs.sum(), leaves))


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **kwargs or {})


def test_eagerly():
    assert_like_plain(example)


def test_a_dispatch_mode_sees_both_ops():
    with Watcher() as watcher:
        assert_like_plain(example)
    assert {"trainboost::example", "trainboost::example_backward"} <= set(watcher.names)


def test_compiled_once_for_any_length():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
    compiled = torch.compile(example, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 5, 9):
        assert_like_plain(compiled, rows)
    forward, backward = graphs
    assert "trainboost.example.default" in forward
    assert "trainboost.example_backward.default" in backward


@pytest.mark.slow
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_under_inductor(mode):
    torch.compiler.reset()
    compiled = torch.compile(example, fullgraph=True)
    if mode is nullcontext:
        assert_like_plain(compiled, 3)
        assert_like_plain(compiled, 5)
    with mode():
        x, layers = problem()
        torch.testing.assert_close(compiled(x, layers), plain(x, layers))


def test_on_fake_tensors():
    with FakeTensorMode():
        x, layers = problem()
        example(x, layers).sum().backward()
    assert x.grad.shape == x.shape


def test_the_template_names_its_content():
    tensors, ints, floats, text = encode(problem())
    assert (len(tensors), ints, floats) == (6, [-2, -2], [0.5, 0.25])
    assert text == encode(problem(7))[-1]
    assert json.dumps({"import": f"{__name__}:Layer"}) in text
    assert decode(tensors, ints, floats, text)[1][1].frozen.dtype == torch.float32
    assert encode([object()])[-1] is encode([lambda: 0])[-1] is None


def test_only_what_backward_names_is_saved_and_hooks_see_it():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        _scaled(torch.randn(2, requires_grad=True), 2.0)
        assert not saved
        x, layers = problem()
        example(x, layers)
    assert any(each is layers[0].frozen.values for each in saved)


def test_only_a_composite_backward_has_a_derivative():
    x, layers = problem()
    with pytest.raises(RuntimeError, match="example has no second derivative"):
        torch.autograd.grad(example(x, layers).sum(), x, create_graph=True)
    assert torch.autograd.gradgradcheck(_scaled, (x.double(), 3.0))


def test_a_misspelt_gradient_is_an_error():
    op = Op(lambda x: x + 1, "misspelt")
    op.register_composite_backward(lambda grad: {"y": grad})
    with pytest.raises(TypeError, match="'y' is not among"):
        op(torch.ones((), requires_grad=True)).backward()
