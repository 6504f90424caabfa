"""A layer decides once what it runs, and still sees every change."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from peft import get_peft_model
from torch import nn

from trainboost_fused_ops.patches import layer_plan, linear, mlp
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.state import ModuleState, current_state
from trainboost_kit.testing.models import enable_checkpointing, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients

BATCH = {**padded_batch(random_examples(2)), "use_cache": False}
NAMES = "self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj"


@pytest.fixture(autouse=True)
def mlp_blocks(monkeypatch):
    monkeypatch.setattr(mlp, "_has_block_kernels", lambda *_: True)


@pytest.fixture
def models(fuse):
    """Ours, which has run once, and stock."""
    ours, stock = (get_peft_model(tiny_model(num_hidden_layers=1), lora_config(lora_dropout=0.2)) for _ in range(2))
    fuse(ours)
    for run in (gradients, planned_gradients):
        run(ours, BATCH)
    return ours, stock


def planned_gradients(model, batch):
    with planned(current_state(model)):
        return gradients(model, batch)


def layer_of(model):
    return model.base_model.model.model.layers[0]


def on_projections(change):
    return lambda model: [change(layer_of(model).get_submodule(name)) for name in NAMES]


def doubled(parameter):
    return nn.Parameter(2 * parameter.detach(), parameter.requires_grad)


def replace_base(layer):
    layer.base_layer = copy.deepcopy(layer.base_layer)
    layer.base_layer.weight.data *= 2


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def switch_adapter(model):
    torch.manual_seed(1)
    model.add_adapter("second", lora_config(r=3))
    model.set_adapter("second")


def merge_one(model):
    layer_of(model).self_attn.k_proj.merge()


CHANGES = {
    "evaluation": lambda model: model.eval(),
    "one dropout's mode": on_projections(lambda layer: layer.lora_dropout.eval()),
    "dropout's rate": on_projections(lambda layer: setattr(layer.lora_dropout.default, "p", 0.6)),
    "scaling": on_projections(lambda layer: layer.set_scale("default", 3)),
    "scaling by a tensor": on_projections(lambda layer: layer.scaling.update(default=torch.tensor(0.3))),
    "disabled": on_projections(lambda layer: layer.enable_adapters(False)),
    "another adapter": switch_adapter,
    "merged": merge_one,
    "a trained base": on_projections(lambda layer: layer.base_layer.weight.requires_grad_()),
    "a trained bias": on_projections(lambda layer: layer.base_layer.bias.requires_grad_()),
    "a frozen adapter": on_projections(lambda layer: layer.lora_A.requires_grad_(False)),
    "the model's dtype": lambda model: model.double(),
    "an adapter's dtype": on_projections(lambda layer: (layer.lora_A.double(), layer.lora_B.double())),
    "a new weight": on_projections(lambda layer: setattr(layer.base_layer, "weight", doubled(layer.base_layer.weight))),
    "no bias": on_projections(lambda layer: setattr(layer.base_layer, "bias", None)),
    "strides": on_projections(lambda layer: setattr(b := layer.lora_B.default.weight, "data", b.T.contiguous().T)),
    "a new base": on_projections(replace_base),
    "a hook": on_projections(lambda layer: layer.lora_A.default.register_forward_hook(lambda _, x, out: 2 * out)),
    "a backward hook": on_projections(lambda layer: layer.register_full_backward_pre_hook(lambda _, g: (2 * g[0],))),
    "a forward": on_projections(lambda layer: wrap_forward(layer.base_layer)),
    "dropout's forward": on_projections(lambda layer: wrap_forward(layer.lora_dropout.default)),
    "a class": on_projections(
        lambda layer: nn.utils.parametrize.register_parametrization(layer.base_layer, "weight", nn.Tanh())
    ),
    "the activation": lambda model: setattr(layer_of(model).mlp, "act_fn", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(models, change):
    ours, stock = models
    for model in models:
        CHANGES[change](model)
    expected = gradients(stock, BATCH)
    assert_parity(gradients(ours, BATCH), expected)
    assert_parity(planned_gradients(ours, BATCH), expected)


def test_a_block_that_is_called_directly_sees_a_change(models):
    x = torch.randn(2, 40)
    with pytest.raises(IndexError), planned(current_state(models[0])):
        models[0](torch.tensor([[10**6]]))
    for model in models:
        CHANGES["scaling"](model.eval())
    torch.testing.assert_close(*(layer_of(model).mlp(x) for model in models), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("hooked", ["input_layernorm", "self_attn.q_proj", "mlp.gate_proj"])
def test_a_change_that_a_hook_makes_during_the_forward_is_seen(models, hooked):
    for model in models:
        change = on_projections(lambda layer: layer.scale_layer(1.5))
        layer_of(model).get_submodule(hooked).register_forward_hook(lambda *_, m=model, f=change: f(m) and None)
    for run in (planned_gradients, gradients, planned_gradients):
        assert_parity(run(models[0], BATCH), gradients(models[1], BATCH))


def test_recent_states_are_not_planned_again(models, monkeypatch):
    ours, found, find = models[0], [], layer_plan._find_adapters
    enable_checkpointing(ours)
    ours.enable_input_require_grads()

    def step():
        for is_training in (True, False):
            for adapters in (nullcontext, ours.disable_adapter):
                with adapters():
                    ours.train(is_training)(**BATCH).loss.backward()

    monkeypatch.setattr(layer_plan, "_find_adapters", lambda layer: found.append(layer) or find(layer))
    step()
    assert found
    found.clear()
    step()
    assert not found


def test_a_planned_forward_checks_nothing_again(models, monkeypatch):
    checks, is_current = [], ModuleState.is_current
    monkeypatch.setattr(ModuleState, "is_current", lambda self: checks.append(self.roots) or is_current(self))
    block, x = layer_of(models[0]).mlp, torch.randn(2, 40)
    block(x)
    assert checks == [(block,)]
    with planned(current_state(models[0])):
        checks.clear()
        block(x)
    assert not checks


def test_no_plan_keeps_a_replaced_weight(models):
    weights = [weakref.ref(each) for each in layer_of(models[0]).parameters()]
    models[0].to("meta")
    gc.collect()
    assert not any(each() is not None for each in weights)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_has_plans_of_its_own(models, clone):
    ours, stock = clone(models[0]), models[1]
    for model in (ours, stock):
        CHANGES["scaling"](model)
    assert_parity(planned_gradients(ours, BATCH), gradients(stock, BATCH))


def test_two_threads_inside_one_attention_each_share_their_own_input(models, monkeypatch):
    ours, stock = (layer_of(model.eval()).self_attn for model in models)
    barrier, sizes, project = threading.Barrier(2, timeout=20), [], layer_plan.project

    def meeting(x, *arguments):
        barrier.wait()
        sizes.append(len(outs := project(x, *arguments)))
        return outs

    monkeypatch.setattr(layer_plan, "project", meeting)
    inputs, angles = torch.randn(2, 1, 5, 40), torch.randn(1, 5, ours.head_dim)
    call = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}
    with ThreadPoolExecutor(2) as pool:
        outs = list(pool.map(lambda x: ours(x, **call)[0], inputs))
    assert sizes == [3, 3, 1, 1]
    torch.testing.assert_close(outs, [stock(x, **call)[0] for x in inputs], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "sizes"),
    [
        (lambda layer: None, [3, 2, 1]),
        (lambda layer: layer.self_attn.k_proj.requires_grad_(False), [2, 2, 1]),
        (lambda layer: layer.self_attn.v_proj.bias.requires_grad_(False), [3, 2, 1]),
        (lambda layer: layer.mlp.up_proj.register_forward_hook(lambda _, x, out: 2 * out), [3, 1, 1, 1]),
    ],
    ids=["nothing", "a frozen layer", "a frozen bias", "a hook"],
)
def test_trained_layers_that_read_one_input_run_as_one_op(fuse, monkeypatch, change, sizes):
    ours, stock = (tiny_model(num_hidden_layers=1) for _ in range(2))
    fuse(ours)
    gradients(ours, BATCH)
    for model in (ours, stock):
        change(model.model.layers[0])
    found, run = [], linear.lean_linears
    monkeypatch.setattr(
        linear, "lean_linears", lambda x, weights, biases: found.append(len(weights)) or run(x, weights, biases)
    )
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    assert found == sizes


def test_a_trained_layer_whose_output_is_unread_gets_no_gradient():
    x, *weights = (torch.randn(4, 4, requires_grad=True) for _ in range(3))
    linear.lean_linears(x, tuple(weights), (None, None))[1].sum().backward()
    assert weights[0].grad is None
    expected = torch.autograd.grad((x @ weights[1].T).sum(), (x, weights[1]))
    torch.testing.assert_close((x.grad, weights[1].grad), expected)
