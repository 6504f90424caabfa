"""A replay gives what the function would give now, or says why it can't."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from trainboost_kit.kernels import cpu_graph, few_rows
from trainboost_kit.kernels.cpu_graph import CpuGraph, ReplayError
from trainboost_kit.kernels.upcast import upcast

WEIGHT = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
UPCAST = upcast(WEIGHT)


class Other(torch.Tensor):
    pass


def in_place(x):
    y = x.new_zeros(4, 8)
    y[1:] = x[:3]
    y += x
    return F.silu(y, inplace=True).mul_(2)


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x @ x.t()


FUNCTIONS = {
    "views and copies": lambda x: x.t().reshape(2, -1).float().chunk(2)[1].expand(3, -1) + 1,
    "layouts that change later": lambda x: (x * 2).t_().unsqueeze_(0).cumsum(1).transpose_(1, 2).exp(),
    "several results": lambda x: x.gather(1, x.topk(3).indices) * x.max(1, keepdim=True).values,
    "in place": in_place,
    "a branch that holds": lambda x: -x if x.any() else x,
    "C": lambda x: few_rows.multiply(x.cos(), [few_rows.Layer(WEIGHT, x[0] + 1)])[0].sin(),
    "C beneath torch": lambda x: F.linear(x, UPCAST),
    "autocast off": without_autocast,
}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_equals_a_call_and_runs_none_of_its_python(name, context):
    with torch.no_grad(), context():
        x, calls = torch.randn(4, 8), []
        graph = CpuGraph(lambda: calls.append(1) or FUNCTIONS[name](x))
        assert graph.problem is None
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert torch.equal(graph.output, FUNCTIONS[name](x))
    assert calls == [1]


@torch.no_grad()
def test_a_graph_keeps_the_memory_that_only_c_was_given():
    x, weights = torch.randn(4, 8), [WEIGHT.clone()]
    storage = weakref.ref(weights[0].untyped_storage())
    graph = CpuGraph(lambda: few_rows.multiply(x, [few_rows.Layer(weights.pop())]))
    assert storage() is not None
    del graph
    assert storage() is None


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x * x.max().item(), "item"),
        (lambda x: F.dropout(x), "random"),
        (lambda x: x.repeat(100, 1), "too much"),
        (torch.autocast("cpu")(lambda x: x @ x.t()), "autocast"),
        (lambda x: x.as_subclass(Other) + 1, "subclass"),
    ],
)
def test_what_cannot_be_replayed_still_runs(function, problem, monkeypatch):
    monkeypatch.setattr(cpu_graph, "MOST_BYTES", 1000)
    x = torch.randn(4, 8)
    torch.manual_seed(0)
    graph = CpuGraph(lambda: function(x))
    torch.manual_seed(0)
    assert torch.equal(graph.output, function(x))
    assert problem in graph.problem


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0], lambda x: x[x.argmax()], lambda x: x if x[0] > 0 else -x, lambda x: x[x.argmax() :]],
    ids=["shape", "place", "branch", "slice"],
)
def test_a_result_that_moves_with_the_values_stops_the_replay(function):
    x = torch.tensor([1.0, 2, -1])
    graph = CpuGraph(lambda: function(x))
    x.neg_()
    with pytest.raises(ReplayError):
        graph.replay()
    assert x.tolist() == [-1, -2, 1]
