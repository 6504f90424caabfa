"""A compiled model, or its compiled layers, on batches that change."""

import inspect

import pytest
import torch
from torch._dynamo.utils import counters

from trainboost_kit.testing.models import enable_checkpointing, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients

# Rows, and the length of the prefix that they share.
BATCHES = [(3, 20), (4, 0), (2, 7), (5, 0), (6, 11)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def batches(**extra):
    for seed, (rows, prefix) in enumerate(BATCHES):
        yield {**padded_batch(random_examples(rows, seed=seed, prefix=prefix)), "use_cache": False, **extra}


def train(model, run, stock, **extra):
    """Compares each batch's gradients with eager stock's. Gives the count of graphs and of frames after each."""
    counts = []
    for batch in batches(**extra):
        model.zero_grad()
        run(**batch).loss.backward()
        assert_parity({name: each.grad for name, each in model.named_parameters()}, gradients(stock, batch))
        counts.append((counters["stats"]["unique_graphs"], counters["frames"]["total"]))
    return counts


def without_hub_routing(model):
    """With `kernels` installed, stock attention sets a global, which torch.compile refuses inside a checkpoint."""
    for layer in model.model.layers:
        kind = type(layer.self_attn)
        layer.self_attn.__class__ = type(kind.__name__, (kind,), {"forward": inspect.unwrap(kind.forward)})
    return model


@pytest.mark.parametrize(
    ("backend", "family", "checkpointing"),
    [
        ("eager", "llama", False),
        pytest.param("aot_eager", "gemma2", True, marks=pytest.mark.slow),
        pytest.param("inductor", "llama", False, marks=pytest.mark.slow),
        pytest.param("inductor", "mistral", True, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_model_stays_unpadded_on_the_same_graphs(unpad, backend, family, checkpointing):
    model = without_hub_routing(tiny_model(family))
    records = unpad(model)
    if checkpointing:
        enable_checkpointing(model)
        model.disable_input_require_grads()  # its hook breaks stock's graph too
    counts = train(model, torch.compile(model, backend=backend), tiny_model(family))
    # The backbone, and the head. Only the head sees the caller's shape, and is compiled again when that changes.
    assert [graphs for graphs, _ in counts] == [2, 3, 3, 3, 3]
    assert len(set(counts[1:])) == 1
    assert (records()["unpadding"].calls, records()["shared_prefixes"].calls) == (5, 3)
    assert records()["unpadding"].backend == "native"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.one_each
def test_compiled_layers_have_no_break(unpad, backend, checkpointing, dynamic):
    model = without_hub_routing(tiny_model())
    records = unpad(model)
    if checkpointing:
        enable_checkpointing(model)
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=dynamic)
    counts = train(model, model, tiny_model())
    assert len(set(counts[0 if dynamic else 1 :])) == 1
    assert counts[0][0] <= 2  # the last layer has hooks of its own
    assert (records()["unpadding"].calls, records()["shared_prefixes"].calls) == (5, 3)


@pytest.mark.slow
def test_a_compiled_model_skips_unlabelled_tokens_in_its_last_mlp(unpad):
    add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    model, stock, rows = without_hub_routing(tiny_model()), tiny_model(), []
    unpad(model)
    add_fused_lm_head(model), add_fused_lm_head(stock)
    enable_checkpointing(model)

    def backend(graph, inputs):
        rows.extend(
            node for node in graph.print_readable(False).splitlines() if ".index_copy_(" in node and "#" not in node
        )
        return graph

    counts = train(model, torch.compile(model, backend=backend), stock, fused_lm_head=True)
    assert len(set(counts[2:])) == 1
    assert len(rows) == 1


@pytest.mark.slow
def test_two_forward_passes_before_their_backward_keep_their_own_documents(unpad):
    model, stock = tiny_model(), tiny_model()
    unpad(model)
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7, 8, 9], [9, 8], [3, 4, 5])]
    pair = [{**padded_batch(order), "use_cache": False} for order in (rows, rows[::-1])]
    for each in (torch.compile(model, backend="aot_eager"), stock):
        (each(**pair[0]).loss + 3 * each(**pair[1]).loss).backward()
    assert_parity(*({name: value.grad for name, value in each.named_parameters()} for each in (model, stock)))


@pytest.mark.slow
def test_a_full_graph_runs_stock_and_says_so(unpad):
    model = tiny_model()
    records = unpad(model)
    train(model, torch.compile(model, backend="eager", fullgraph=True), tiny_model())
    assert not records()["unpadding"].active
    assert "full graph" in str(records()["unpadding"])
