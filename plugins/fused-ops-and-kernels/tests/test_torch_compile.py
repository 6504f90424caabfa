import pytest
import torch
from peft import get_peft_model
from torch._dynamo.backends.registry import lookup_backend

from trainboost_fused_ops.patches import mlp
from trainboost_kit.testing.models import enable_checkpointing, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients

BATCHES = [{**padded_batch(random_examples(3, seed=n, prefix=7 * n)), "use_cache": False} for n in range(4)]


class Spy:
    def __init__(self, backend):
        torch.compiler.reset()
        self.compile, self.graphs = lookup_backend(backend), []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.print_readable(print_output=False))
        return self.compile(graph, inputs)

    def ops(self, *names):
        return [name for name in names if f"trainboost.{name}_call.default" in "".join(self.graphs)]


def build(layers, lora=True):
    model = tiny_model(num_hidden_layers=layers)
    return get_peft_model(model, lora_config()) if lora else model


def assert_like_stock(ours, stock, batch):
    found = {name.replace("_orig_mod.", ""): each for name, each in gradients(ours, batch).items()}
    assert_parity(found, gradients(stock, batch))


def test_layers_share_one_graph_and_new_lengths_compile_once(fuse, monkeypatch):
    monkeypatch.setattr(mlp, "_has_block_kernels", lambda *_: True)
    ours, stock, spy = build(3), build(3), Spy("eager")
    enable_checkpointing(ours)
    ours.enable_input_require_grads()
    fuse(ours)
    for layer in ours.base_model.model.model.layers:
        layer.compile(backend=spy, fullgraph=True)
    for batch in BATCHES:
        assert_like_stock(ours, stock, batch)
    assert len(spy.graphs) == 2, "one for the first length, and one for any"
    assert len(spy.ops("rms_norm", "rope", "lora_projections", "lora_mlp")) == 4
    assert [each.count("lora_projections_call.default") for each in spy.graphs] == [2, 2], (
        "one for Q, K and V, and one for O"
    )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow_where(checkpointing=False)
def test_a_whole_model_has_both_blocks(fuse, monkeypatch, checkpointing):
    monkeypatch.setattr(mlp, "_has_block_kernels", lambda *_: True)
    ours, stock, spy = build(1), build(1), Spy("aot_eager")
    if checkpointing:
        enable_checkpointing(ours)
    fuse(ours)
    assert_like_stock(torch.compile(ours, backend=spy), stock, BATCHES[0])
    (layers,) = (each for each in spy.graphs if "lora_" in each)
    assert (layers.count("lora_projections_call.default"), layers.count("lora_mlp_call.default")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "lora in blocks", "full"])
def test_a_whole_model_under_inductor(fuse, monkeypatch, kind):
    monkeypatch.setattr(mlp, "_has_block_kernels", lambda *_: "blocks" in kind)
    ours, stock, spy = build(2, kind != "full"), build(2, kind != "full"), Spy("inductor")
    records, compiled, counts = fuse(ours), torch.compile(ours, backend=spy), []
    for batch in BATCHES:
        assert_like_stock(compiled, stock, batch)
        counts.append(len(spy.graphs))
    assert counts[0] <= 3
    assert counts[1] == counts[3]
    assert len(spy.ops("rms_norm", "rope", "lora_mlp" if "blocks" in kind else "gated")) == 3
    assert all(each.active and not each.fallbacks for each in records().values() if each.name != "lean_linear")


@pytest.mark.slow
def test_switching_adapters_off_reaches_a_compiled_model(fuse):
    ours, stock, ids = build(1), build(1), BATCHES[0]["input_ids"]
    fuse(ours)
    compiled = torch.compile(ours, backend=Spy("aot_eager"))
    torch.testing.assert_close(compiled(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)
    with ours.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(compiled(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)
