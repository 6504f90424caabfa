"""On a CPU, decode steps are replayed, and give stock's tokens."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from trainboost_devtools.hooks import unnoticed
from trainboost_kit.kernels.cpu_graph import CpuGraph
from trainboost_kit.testing.models import FAMILIES, padded_batch, random_examples, tiny_model
from trainboost_padding_free.patches import replay


@pytest.fixture
def replays(monkeypatch):
    found, run = [], CpuGraph.replay
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: found.append(graph) or run(graph))
    return found


def generate(model, **options):
    torch.manual_seed(1)
    batch = padded_batch(random_examples(3, prefix=4), "left")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    return model.eval().generate(**inputs, max_new_tokens=9, eos_token_id=None, do_sample=True, **options)


@pytest.mark.one_each("family")
@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "gpt_neox"])
def test_all_steps_but_the_first_are_replayed(unpad, replays, family, context):
    stock, ours = tiny_model(family), tiny_model(family)
    unpad(ours)
    with context():
        assert torch.equal(generate(ours), generate(stock))
    assert (len(replays), len(set(replays))) == (7, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
        lambda model: setattr(model.model.norm, "variance_epsilon", 1e3),
    ],
    ids=["a weight", "a setting"],
)
def test_a_model_that_changes_midway_is_no_longer_replayed(unpad, replays, change):
    def run(model):
        steps = []

        def criterion(ids, scores, **unused):
            steps.append(len(steps) == 4 and change(model))
            return torch.zeros(len(ids), dtype=torch.bool)

        return generate(model, stopping_criteria=[criterion])

    stock, ours = tiny_model(), tiny_model()
    unpad(ours)
    assert torch.equal(run(ours), expected := run(stock))
    assert not torch.equal(expected, generate(tiny_model()))
    assert len(replays) == 3


def test_weights_that_sharding_moves_between_steps_are_not_read_where_they_were(unpad, replays, monkeypatch):
    monkeypatch.setattr(replay, "dist", SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True))
    model, old = tiny_model(), []

    def move(module, args):
        if len(replays) == 2:  # by now they are trusted
            old.append(model.model.norm.weight.data)
            model.model.norm.weight.data = old[-1].clone()
            old[-1].zero_()

    unpad(model)
    model.register_forward_pre_hook(unnoticed(move))
    assert torch.equal(generate(model), generate(tiny_model()))
    assert old


def test_steps_are_not_recorded_while_rows_finish_in_quick_succession(monkeypatch):
    recorded = []
    monkeypatch.setattr(replay, "CpuGraph", lambda step: recorded.append(int(rows)) or CpuGraph(step))
    runner, x = replay.ReplayedSteps(tiny_model(), may_change=False), torch.ones(1)
    with torch.no_grad():
        runner.begin()
        for index, steps in enumerate([2, 2, 3, 2, 9, 1, 1]):
            rows = torch.tensor(index)
            for _ in range(steps):
                runner.run(lambda: (x + 1,), rows)
    assert recorded == [0, 4, 5]


def test_a_replay_that_differs_is_never_used(unpad, monkeypatch):
    stock, ours, replays = tiny_model(), tiny_model(), []
    unpad(ours)
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: replays.append(graph))  # so the output is the last step's
    assert torch.equal(generate(ours), generate(stock))
    assert len(replays) == 1
