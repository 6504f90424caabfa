"""Whole training runs, against stock."""

from unittest.mock import patch

import pytest
import torch
from peft import get_peft_model

from trainboost_kit.kernels import cpu, int16
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.models import (
    FAMILIES,
    OTHER_DECODERS,
    lora_config,
    padded_batch,
    random_examples,
    tiny_model,
)
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps

lora_and_full = pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])


def race(config, family="llama", adapter=None, **arguments):
    """Trains stock and ours, asserts that they agree, and gives our records."""
    stock, ours = (
        train_two_steps(tiny_model(family), random_examples(), each, adapter and adapter(), **arguments)
        for each in (None, config)
    )
    assert_parity(ours.updates, stock.updates)
    for our_log, stock_log in zip(ours.logs, stock.logs, strict=True):
        for key, value in stock_log.items():
            assert "second" in key or "runtime" in key or our_log[key] == pytest.approx(value, rel=1e-4), key
    return ours.report["FusedOpsPlugin"].patches


@lora_and_full
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_each("family")
def test_updates_and_metrics_equal_stocks_and_every_patch_ran(config, family, lora):
    records = race(config, family, lora_config if lora else None)
    assert set(records) == {"rms_norm", "rope", "gated_mlp", "lora" if lora else "lean_linear", "lm_head"}
    for record in records.values():
        assert record.active, record
        assert not record.left, record
        assert not record.fallbacks, record
        assert record.name == "lean_linear" or record.calls == 4 * len(record.patched)


@lora_and_full
@pytest.mark.parametrize("family", OTHER_DECODERS)
@pytest.mark.one_each("family")
def test_other_decoders_train_correctly_with_whatever_matches(config, family, lora):
    assert race(config, family, lora_config if lora else None)["lm_head"].calls == 4


@lora_and_full
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(config, lora, reentrant):
    """The same seed gives stock's masks, in forward, recomputation and backward."""
    options = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    records = race(config, adapter=(lambda: lora_config(lora_dropout=0.3)) if lora else None, **options)
    assert records["gated_mlp"].calls == 2 * 4 * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss_type": "dft"},
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 32},
        {"eval_strategy": "steps", "eval_steps": 1},
        {"label_smoothing_factor": 0.1},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_trainers_other_options(config, arguments):
    assert race(config, "gemma2", **arguments)["lm_head"].active


@pytest.mark.slow
def test_the_trainer_may_compile_the_model(config):
    torch.compiler.reset()
    assert (
        race(config, adapter=lora_config, torch_compile=True, torch_compile_backend="aot_eager")["lm_head"].calls == 4
    )


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@lora_and_full
@pytest.mark.one_each("backend")
def test_whole_models_on_every_back_end(fuse, family, lora, backend):
    stock, ours = (get_peft_model(m, lora_config()) if lora else m for m in map(tiny_model, [family] * 2))
    ours.load_state_dict(stock.state_dict())
    records, batch = fuse(ours), padded_batch(random_examples(2))
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert {records()[name].backend for name in ("rms_norm", "rope", "gated_mlp", "lm_head")} == {backend}


@lora_and_full
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bf16 weights", "autocast only"])
@pytest.mark.parametrize("kernels", ["reference", "native"])
@pytest.mark.one_each("family")
def test_bfloat16_is_about_as_near_float64_as_stock(fuse, family, lora, weights, kernels):
    """Also with autocast over float32 weights. The native kernels multiply as int16, where the CPU can."""
    method = "int16" if kernels == "native" and int16.is_available() else "float32"

    def run(dtype, autocast, fused=False):
        model = tiny_model(family, dtype=torch.bfloat16).to(dtype)
        model = get_peft_model(model, lora_config()) if lora else model
        model = model.double() if dtype == torch.float64 else model
        for name, parameter in model.named_parameters():
            if "lora_" in name:  # PEFT draws these in a dtype that depends on the base
                parameter.data.copy_(
                    0.2 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(name)))
                )
        if fused:
            fuse(model)
        # No mask: in float64, Gemma 2's own attention gives NaN on a fully masked row.
        found = gradients(model, {**padded_batch(random_examples(16)), "attention_mask": None}, autocast=autocast)
        return torch.cat([gradient.double().flatten() for gradient in found.values()])

    exact = run(torch.float64, None)
    for autocast in {torch.bfloat16, None if weights == torch.bfloat16 else torch.bfloat16}:
        with use_backend(kernels), cpu.use_method(method), patch.object(int16, "product", wraps=int16.product) as spy:
            stock, ours = (relative_error(run(weights, autocast, fused), exact) for fused in (False, True))
        assert 1e-4 < ours <= STOCK_ERROR_FACTOR * stock < 0.5
        assert spy.called == (method == "int16")


def test_unequal_microbatches_give_the_gradients_of_one_big_batch(config):
    split = train_two_steps(tiny_model(), random_examples(), config)
    whole = train_two_steps(
        tiny_model(), random_examples(), per_device_train_batch_size=6, gradient_accumulation_steps=1
    )
    assert_parity(split.updates, whole.updates)


def test_a_host_that_forgets_the_callbacks_is_only_slower(config, monkeypatch):
    monkeypatch.setattr("trainboost.AccelerationFramework.prepare", lambda self, trainer: None)
    records = race(config, adapter=lora_config)
    assert not records["lora"].active
    assert records["lm_head"].active


@pytest.mark.parametrize(
    ("key", "gone"),
    [
        ("fused_lora", "lora"),
        ("fast_loss", "lm_head"),
        ("fast_rms_layernorm", "rms_norm"),
        ("fast_rope_embeddings", "rope"),
        ("fast_mlp", "gated_mlp"),
    ],
)
@pytest.mark.slow
def test_each_switch_turns_off_its_own_patch(key, gone):
    records = race({"plugins": {"training": {"fused_ops_and_kernels": {key: False}}}}, adapter=lora_config)
    assert set(records) == {"rms_norm", "rope", "gated_mlp", "lora", "lm_head"} - {gone}


def test_fms_accelerations_form_loads():
    section = {"base_layer": "auto_gptq", "fused_lora": True, "fast_loss": "fused_ce_liger"}
    assert race({"plugins": {"peft": {"quantization": {"fused_ops_and_kernels": section}}}})["lm_head"].active
