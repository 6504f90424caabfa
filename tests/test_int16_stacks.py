"""Experts, streaming, budgets, ranks and towers in bfloat16, on a CPU that takes its products on int16."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import get_peft_model

import trainboost_distributed.plugin  # noqa: F401  (once, and not in every forked rank)
from trainboost import AccelerationFramework
from trainboost_devtools import jobs
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.kernels import int16
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.loading import load_model
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model
from trainboost_kit.testing.parity import gradients
from trainboost_kit.testing.products import emulated_products
from trainboost_kit.testing.vision import VISION, picture_batch, tiny_vision_model
from trainboost_long_context.patches.checkpoint_stack import CheckpointStack

pytestmark = pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
MOE, STREAMING = {"moe": {"megablocks": {}}}, {"layer_streaming": {"resident_layers": 0}}
BUDGET = {"long_context": {"activation_budget": "1GB"}}
# The family, the sections beside `KERNELS`, and the patches that must run.
STACKS = {
    "experts": ("mixtral", MOE, {"experts"}),
    "streaming": ("llama", STREAMING, {"streamed_weights"}),
    "streamed experts": ("mixtral", STREAMING | MOE, {"streamed_weights", "experts"}),
    "streamed experts, one at a time": ("mixtral", STREAMING, {"streamed_weights", "routed_experts"}),
    "budget": ("llama", BUDGET, {"tiles", "offloading"}),
    "experts in a budget": ("mixtral", BUDGET | MOE, {"tiles", "experts"}),
    "fsdp": ("llama", {"distributed": {"fsdp": {}}}, set()),
    "tensor": ("llama", {"distributed": {"tensor_parallel": {"degree": 2}}}, set()),
    "pipeline": ("llama", {"distributed": {"pipeline_parallel": {"stages": 2}}}, set()),
    "expert parallel": ("mixtral", {"distributed": {}, "moe": {"megablocks": {"ep_degree": 2}}}, {"experts"}),
}


def assert_as_near_float64_as_stock(ours, stock, exact):
    """A tiny tensor's own error is mostly luck, so each may also have its share of stock's whole error."""
    errors = [torch.stack([(each[name] - exact[name]).norm() for name in exact]) for each in (ours, stock)]
    assert errors[0].norm() <= STOCK_ERROR_FACTOR * errors[1].norm()
    assert (errors[0] <= STOCK_ERROR_FACTOR * errors[1] + errors[1].norm() / len(exact) ** 0.5).all()


def on_int16(function):
    """What `function` gives. It must take int16 products, and none that torch emulates."""
    with patch.object(int16, "address", wraps=int16.address) as address, emulated_products() as emulated:
        result = function()
    assert address.called
    assert not emulated
    return result


@pytest.fixture(autouse=True)
def harsh(monkeypatch):
    """Streamed weights take several tiles. Under a budget, every layer is recomputed in tiles, and offloaded."""
    monkeypatch.setattr("trainboost_streaming.ops.reader.BLOCK_BYTES", 3000)
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)
    monkeypatch.setattr("trainboost_long_context.patches.recompute_planner._AMPLE", 1e12)
    monkeypatch.setattr(Estimate, "needs", lambda self, budget: self.tiled._replace(tile=7))
    monkeypatch.setattr(Estimate, "offloaded", lambda self, budget: 1)
    trim = CheckpointStack.trim
    monkeypatch.setattr(CheckpointStack, "trim", lambda self, device, _, attention: trim(self, device, 0, attention))


def train_on_int16(job):
    trainer, framework = job.build()
    on_int16(trainer.train)
    trainer.save_model()
    return jobs.Outcome([], framework.report()).calls()


def loading_in(dtype):
    def load(folder, framework):
        is_custom = framework and framework.requires_custom_loading
        options = {"experts_implementation": "eager"} if framework is None else {}
        return (framework.model_loader if is_custom else load_model)(str(folder), dtype=dtype, **options)

    return patch.object(jobs, "load_with", load)


@pytest.mark.parametrize(
    ("name", "has_lora"),
    [
        pytest.param(name, has_lora, marks=[pytest.mark.slow] * (name != "streamed experts"))
        for name, (_, sections, _) in STACKS.items()
        for has_lora in (True, False)
        if has_lora or "layer_streaming" not in sections
    ],
)
def test_a_stack_is_as_near_float64_as_stock(name, has_lora, tmp_path, bfloat16_method):
    """Adapters train on bfloat16 weights, and all weights under autocast."""
    (family, sections, patches), folder = STACKS[name], tmp_path / "model"
    # Every token takes every expert, or rounding would change its choices.
    settings = {"num_local_experts": 4, "num_experts_per_tok": 4}
    tiny_model(family, **settings if family == "mixtral" else {}).bfloat16().save_pretrained(folder)
    adapter = ADAPTATIONS["expert LoRA"] if family == "mixtral" else lora_config
    ranks, dtype = 1 + ("distributed" in sections), torch.bfloat16 if has_lora else torch.float32
    ours = jobs.TinyJob(folder, tmp_path / "ours", {"training": KERNELS | sections}).but(bf16=True, max_steps=1)
    ours = replace(ours, adapter=adapter) if has_lora else ours
    stock = ours.alone(ranks)
    exact = replace(stock, output=tmp_path / "exact").but(bf16=False)
    with loading_in(dtype):
        calls = on_ranks(ranks, partial(train_on_int16, ours))[0] if ranks > 1 else train_on_int16(ours)
        stock.run()
    with loading_in(torch.float64):
        exact.run()
    assert all(calls[each] for each in patches), calls
    assert_as_near_float64_as_stock(ours.saved(), stock.saved(), exact.saved())


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each != "idefics3")) for each in VISION]
)
def test_a_vision_model_is_as_near_float64_as_stock(family, trains_tower, bfloat16_method):
    def make(dtype):
        model = tiny_vision_model(family).bfloat16().to(dtype)
        return model if trains_tower else get_peft_model(model, lora_config(target_modules=r".*(e|t)_model.*down_proj"))

    ours, batch = make(torch.bfloat16), picture_batch(family, [0, 1, 2])
    AccelerationFramework({"plugins": {"training": KERNELS}}).augmentation(ours)
    found = on_int16(lambda: gradients(ours, batch))
    assert_as_near_float64_as_stock(found, *(gradients(make(each), batch) for each in (torch.bfloat16, torch.float64)))
