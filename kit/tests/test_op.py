"""One definition gives the same results eagerly, under a dispatch mode and compiled."""

import gc
import json
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainboost_kit.kernels import library_op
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
def _(grad, layers, output, saved, witness, needs_layers):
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


def test_needs_come_last():
    with pytest.raises(TypeError, match="in the order"):
        Op(lambda x: x, "disordered").register_composite_backward(lambda grad, needs_x, x: {})


def test_vmap_loops_over_forward_and_backward():
    (x, layers), xs = problem(), torch.randn(3, 2, 5, 4, requires_grad=True)
    leaves = xs, layers[1].gain, layers[1].bias

    def results(function):
        out = torch.vmap(torch.vmap(lambda x: function(x, layers), 1))(xs)
        y, cotangents = function(x, layers), torch.arange(24.0).view(2, 3, 4)
        rows = torch.vmap(lambda each: torch.autograd.grad(y, x, each, retain_graph=True))(cotangents)
        return out, torch.autograd.grad(out.sum(), leaves), rows

    torch.testing.assert_close(results(example), results(plain))
    with pytest.raises(RuntimeError, match="only vmap"):
        torch.func.grad(lambda x: example(x, layers).sum())(x)


@Op
def _times_length(x):
    return x * len(x), len(x)


_times_length.register_fake(lambda x: (torch.empty_like(x), len(x)))
_times_length.register_backward(lambda grad, saved: {"x": grad * saved})


def assert_gradient_is_length(length):
    x = torch.ones(length, requires_grad=True)
    assert torch.autograd.grad(_times_length(x).sum(), x)[0].tolist() == [length] * length


def test_another_thread_leaves_a_results_numbers_alone():
    def other_call():
        with Watcher():
            assert_gradient_is_length(5)

    class Interrupted(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func.name() == "trainboost::times_length":
                (thread := threading.Thread(target=other_call)).start()
                thread.join()
            return result

    with Interrupted():
        assert_gradient_is_length(2)


def test_a_mode_may_answer_from_its_cache():
    class Caching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.name() == "trainboost::times_length" and len(args[0][0]) == 2:
                return [torch.full((2,), 2.0)]
            return func(*args, **kwargs or {})

    with Caching():
        assert_gradient_is_length(5)
        assert_gradient_is_length(2)


def test_changed_source_changes_the_calls_that_the_compiler_caches(tmp_path):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.extend(args[3:] if func.namespace == "trainboost" else ())
            return func(*args, **kwargs or {})

    for factor in (2, 3):
        (tmp_path / "helper.py").write_text(f"FACTOR = {factor}")
        library_op._checksum.cache_clear()
        op = Op(eval(compile("lambda x: x + 1", tmp_path / "op.py", "eval")), f"revised_{factor}")
        op.register_fake(lambda x: torch.empty_like(x))
        with Recorder():
            op(torch.ones(1))
    assert len(set(calls)) == 2


@pytest.mark.parametrize("mode", [nullcontext, Watcher])
@pytest.mark.parametrize("has_backward", [False, True])
def test_no_tensor_waits_for_the_garbage_collector(mode, has_backward):
    gc.disable()
    try:
        with mode():
            x, layers = problem()
            x = x * 1
            out = example(x, layers)
            total, storages = out.sum(), [weakref.ref(each.untyped_storage()) for each in (x, out)]
            del x, out
            assert all(each() is not None for each in storages)
            if has_backward:
                total.backward()
            else:
                del total
        assert all(each() is None for each in storages)
    finally:
        gc.enable()


@Op
def _applied(x, function):
    return function(x)


_applied.register_fake(lambda x: torch.empty_like(x))


def test_an_object_with_no_name_is_a_graph_break():
    module, x = torch.nn.Tanh(), torch.randn(3)
    compiled = torch.compile(lambda x: _applied(x, partial(module.forward)), backend="eager")
    torch.testing.assert_close(compiled(x), x.tanh())
