"""Query, key and value as one node, and the MLP as one block."""

from collections import Counter

import pytest
import torch
from peft import get_peft_model

from trainboost_fused_ops.patches import mlp
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels.tape import forget_tapes
from trainboost_kit.testing.models import enable_checkpointing, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients

BATCH = {**padded_batch(random_examples(3)), "use_cache": False}


@pytest.fixture(autouse=True)
def mlp_blocks(monkeypatch):
    """The block runs only where it has kernels, but its references must be right too."""
    monkeypatch.setattr(mlp, "_has_block_kernels", lambda *_: True)


def adapted(**options):
    return get_peft_model(tiny_model(num_hidden_layers=1), lora_config(**options))


def layer_of(model):
    return model.base_model.model.model.layers[0]


def compare(fuse, change=lambda model: None, **options):
    """Asserts parity, and gives the numbers of projection nodes and of MLP nodes."""
    stock, ours = adapted(**options), adapted(**options)
    fuse(ours)
    for model in (stock, ours):
        change(model)
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    seen, stack = set(), [ours(**BATCH).loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    names = Counter(node.name() for node in seen)
    return names["trainboost_lora_projections_Backward"], names["trainboost_lora_mlp_Backward"]


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_layer_has_three_lora_nodes(fuse, dropout, backend):
    assert compare(fuse, lora_dropout=dropout, alpha_pattern={"k_proj": 1, "up_proj": 11}) == (2, 1)


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"target_modules": ["q_proj", "v_proj", "up_proj"]}, (2, 0)),
        ({"rank_pattern": {"k_proj": 2, "down_proj": 7}}, (6, 0)),
        ({"bias": "all"}, (7, 0)),
    ],
    ids=["some layers", "unequal ranks", "trained biases"],
)
def test_layers_that_differ_run_apart(fuse, options, nodes):
    assert compare(fuse, **options) == nodes


@pytest.mark.parametrize(("name", "nodes"), [("self_attn.k_proj", (4, 1)), ("mlp.down_proj", (4, 0))])
def test_a_hook_on_a_projection_still_runs(fuse, name, nodes):
    def hook(model):
        layer_of(model).get_submodule(name).register_forward_pre_hook(lambda module, args: 2 * args[0])

    assert compare(fuse, hook) == nodes


@pytest.mark.parametrize("twist", ["another input", "changed in place", "never read", "no gradient", "graph break"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_result_is_taken_only_for_the_same_input(fuse, twist, compiled):
    models = []

    def change(model):
        models.append(model)
        attention = layer_of(model).self_attn

        class Twisted(type(attention)):
            def forward(self, hidden_states, **kwargs):
                x = hidden_states.clone()
                changes = twist == "changed in place" or (twist == "graph break" and not torch.is_grad_enabled())
                total = self.q_proj(x.clone() if changes and is_stock else x)
                if changes:
                    total = total.detach()
                    x *= 2
                if twist == "graph break":
                    torch._dynamo.graph_break()
                with torch.set_grad_enabled(twist != "no gradient" and torch.is_grad_enabled()):
                    value = self.v_proj(3 * x if twist == "another input" else x)
                key = value if twist == "never read" else self.k_proj(x)
                return total + torch.cat((key, value), -1), None

        is_stock = "forward" not in vars(attention)
        attention.__class__ = Twisted
        if not is_stock:
            attention.forward.__self__._rotation.forward = Twisted.forward
            attention.forward.__self__._rotation.traceable_forward = Twisted.forward
        if compiled and not is_stock:
            torch.compiler.reset()
            attention.compile(backend="aot_eager", fullgraph=twist != "graph break")

    compare(fuse, change)
    if twist == "graph break":
        with torch.no_grad():
            torch.testing.assert_close(*(model(**BATCH).loss for model in models))


def test_a_frozen_adapter_and_a_frozen_input(fuse):
    def freeze(model):
        layer_of(model).self_attn.k_proj.requires_grad_(False)
        layer_of(model).mlp.up_proj.lora_A.requires_grad_(False)

    assert compare(fuse, freeze) == (2, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(fuse, reentrant):
    def checkpoint(model):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()

    compare(fuse, checkpoint, lora_dropout=0.3)


def test_checkpointing_does_not_recompute_the_last_product(fuse, monkeypatch):
    model, recomputed, matmul_t = adapted(), [], DenseWeight.matmul_t
    model.enable_input_require_grads()
    enable_checkpointing(model)
    fuse(model)
    loss = model(**BATCH).loss
    monkeypatch.setattr(DenseWeight, "matmul_t", lambda self, *args: recomputed.append(self) or matmul_t(self, *args))
    forget_tapes()  # they would pass the spy by
    loss.backward()
    names = {weight: name.split(".")[1] for name, weight in layer_of(model).named_parameters() if "base" in name}
    assert [names[each.weight][:-5] for each in recomputed] == ["q", "k", "v", "o", "gate", "up"]


def test_trained_layers_share_one_cast_of_an_input_that_has_no_recipe(fuse):
    stock, ours = (tiny_model(num_hidden_layers=1) for _ in range(2))
    fuse(ours)
    x, found, copies = torch.randn(2, 9, 40, requires_grad=True), [], []
    for model in (ours, stock):
        saved, block = [], model.model.layers[0].mlp
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each, to=saved: to.append(each) or each, lambda x: x)
        with torch.autocast("cpu", torch.bfloat16), hooks:
            out = block(x * 1)  # autocast casts a leaf only once
        copies.append(len({each.data_ptr() for each in saved if each.numel() == x.numel()}))
        found.append(torch.autograd.grad(out.sum(), [x, *block.parameters()]))
    assert copies == [1, 2]
    assert all((a - b).norm() < 2e-2 * b.norm() for a, b in zip(*found, strict=True))  # bfloat16's rounding


def test_a_second_derivative_is_refused(fuse):
    model = adapted()
    fuse(model)
    x = torch.randn(2, 40, requires_grad=True)
    for block in (layer_of(model).mlp, layer_of(model).self_attn.o_proj):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(block(x).sum(), x, create_graph=True)
