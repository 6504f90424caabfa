"""Experts, streaming, budgets, ranks and towers in bfloat16, on a CPU that takes its products on int16."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import get_peft_model
from transformers import PreTrainedModel

import trainboost_distributed.plugin  # noqa: F401  (once, and not in every forked rank)
from trainboost import AccelerationFramework
from trainboost_devtools import jobs
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.kernels import int16
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.loading import load_model
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model
from trainboost_kit.testing.parity import dense_twin, gradients
from trainboost_kit.testing.products import emulated_products
from trainboost_kit.testing.vision import VISION, picture_batch, tiny_vision_model
from trainboost_long_context.patches.checkpoint_stack import CheckpointStack
from trainboost_padding_free.patches import tower_attention

pytestmark = pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)

KERNELS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
MOE, STREAMING = {"moe": {"megablocks": {}}}, {"layer_streaming": {"resident_layers": 0}}
BUDGET = {"long_context": {"activation_budget": "1GB"}}
# The family, the sections beside `KERNELS`, and the patches that must run.
STACKS = {
    "experts": ("mixtral", MOE, {"experts"}),
    "NF4 experts": ("mixtral", MOE, {"experts"}),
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
    # TRL would round the adapters of a 4-bit model to bfloat16.
    monkeypatch.setattr(PreTrainedModel, "is_loaded_in_4bit", property(lambda _: False, lambda *_: None), raising=False)
    trim = CheckpointStack.trim
    monkeypatch.setattr(CheckpointStack, "trim", lambda self, device, _, attention: trim(self, device, 0, attention))


def train(job, dtype):
    """The update of each saved tensor, and how often each patch ran."""

    def load(folder, framework):
        is_custom = framework and framework.requires_custom_loading
        return (framework.model_loader if is_custom else load_model)(str(folder), dtype=dtype)

    with patch.multiple(jobs, load_with=load, dense_twin=lambda *args: dense_twin(*args).to(dtype)):
        trainer, framework = job.build()
    if framework is None:
        causal_lm(trainer.model).set_experts_implementation("eager")  # the others refuse float64, or odd widths

    def saved():
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        tensors = {name: each.clone() for name, each in job.saved().items()}
        trainer.accelerator.wait_for_everyone()
        return tensors

    start = saved()
    on_int16(trainer.train) if framework else trainer.train()
    updates = {name: each - start[name] for name, each in saved().items()}
    return updates, framework and jobs.Outcome([], framework.report()).calls()


@pytest.mark.parametrize(
    ("name", "has_lora"),
    [
        pytest.param(name, has_lora, marks=[pytest.mark.slow] * (name != "streamed experts"))
        for name, (_, sections, _) in STACKS.items()
        for has_lora in (True, False)
        if has_lora or not ("layer_streaming" in sections or "NF4" in name)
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
    plugins = {"training": KERNELS | sections} | (
        {"peft": {"quantization": {"bitsandbytes": {}}}} if "NF4" in name else {}
    )
    ours = jobs.TinyJob(folder, tmp_path / "ours", plugins).but(bf16=True, max_steps=1)
    ours = replace(ours, adapter=adapter) if has_lora else ours
    stock = ours.alone(ranks)
    exact = replace(stock, output=tmp_path / "exact").but(bf16=False)
    found, calls = on_ranks(ranks, partial(train, ours, dtype))[0] if ranks > 1 else train(ours, dtype)
    assert all(calls[each] for each in patches), calls
    assert_as_near_float64_as_stock(found, train(stock, dtype)[0], train(exact, torch.float64)[0])


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each != "idefics3")) for each in VISION]
)
def test_a_vision_model_is_as_near_float64_as_stock(family, trains_tower, bfloat16_method):
    def make(dtype):
        model, adapter = tiny_vision_model(family), lora_config(target_modules=r".*(language|text)_model.*down_proj")
        return (model if trains_tower else get_peft_model(model, adapter)).bfloat16().to(dtype)

    def all_gradients(model):
        """On several batches. With Gemma 4's sharp attention, stock's own error varies tenfold among them."""
        starts = range(0, 3 * (24 if family == "gemma4" else 6), 3)
        found = [gradients(model, picture_batch(family, range(at, at + 3))) for at in starts]
        return {name: torch.stack([each[name] for each in found]) for name in found[0]}

    ours = make(torch.bfloat16)
    AccelerationFramework({"plugins": {"training": KERNELS}}).augmentation(ours)
    with patch.object(tower_attention, "attend", wraps=tower_attention.attend) as attend:
        on_int16(lambda: gradients(ours, picture_batch(family, [0, 1])))
    assert attend.called
    assert_as_near_float64_as_stock(*map(all_gradients, (ours, make(torch.bfloat16), make(torch.float64))))
