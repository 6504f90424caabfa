"""Models with recurrent or convolutional layers, on the default plugins."""

from functools import partial
from pathlib import Path

import pytest
import torch

from trainboost import AccelerationFramework
from trainboost_devtools.methods import assert_method_parity
from trainboost_fused_ops.patches import libraries
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.testing.models import HYBRIDS, lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps

STACK = Path(__file__).parents[1] / "configs/moe.yaml"
each_family = pytest.mark.parametrize("family", HYBRIDS)


def records_of(report):
    return {name: each for plugin in report.values() for name, each in plugin.patches.items()}


def twins(family, **overrides):
    ours, framework = tiny_model(family, **overrides), AccelerationFramework(STACK)
    framework.augmentation(ours)
    return ours, tiny_model(family, **overrides), lambda: records_of(framework.report())


@pytest.mark.one_each("family")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("has_lora", [True, False])
@each_family
def test_updates_equal_stock_and_every_patch_ran(family, has_lora, checkpointing):
    def train(config):
        adapter = lora_config(exclude_modules=["out_proj"]) if has_lora else None  # PEFT refuses that of Mamba
        return train_two_steps(
            tiny_model(family), random_examples(prefix=37), config, adapter, activation_checkpointing=checkpointing
        )

    stock, ours = train(None), train(STACK)
    assert_parity(ours.updates, stock.updates)
    records = records_of(ours.report)
    for name in (
        "recurrent",
        "unpadding",
        "shared_prefixes",
        "lm_head",
        "gated_mlp",
        *["gated_norm"] * (family != "lfm2"),
    ):
        assert records[name].active, name
        assert not records[name].fallbacks, records[name]
    assert records["experts"].active == (family in ("qwen3_next", "nemotron_h"))


@each_family
def test_packed_documents_do_not_affect_each_other(family):
    (ours, stock, _), ids = twins(family), torch.randint(2, 100, (2, 50))
    ids[1, 41:], positions = ids[0, 41:], torch.arange(50)[None] % 41
    alone = stock.base_model(ids[:1, 41:], use_cache=False)[0]
    for row in ids.split(1):
        torch.testing.assert_close(ours.base_model(row, position_ids=positions)[0][:, 41:], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_bias", [False, True])
def test_left_padding_is_removed_unless_a_bias_gives_it_a_state(has_bias):
    ours, stock, records = twins("granitemoehybrid", mamba_proj_bias=has_bias)
    batch = padded_batch(random_examples(3), "left")
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["unpadding"].active != has_bias


@each_family
def test_rollouts_give_stock_tokens(family):
    (ours, stock, records), batch, found = twins(family), padded_batch(2 * random_examples(3, prefix=7), "left"), []
    for model in (ours, stock):
        torch.manual_seed(0)
        options = {"max_new_tokens": 8, "eos_token_id": list(range(1, 131, 9)), "do_sample": True}
        found.append(model.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options))
    assert torch.equal(*found)
    assert records()["rollouts"].calls == 1, records()["rollouts"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_other_methods(family, method):
    run = assert_method_parity(method, STACK, make=partial(tiny_model, family), has_lora=False)
    assert records_of(run.report)["shared_prefixes"].active


def test_a_collators_document_numbers_are_kept_without_unpadding():
    ours, stock, ids = tiny_model("qwen3_5_text"), tiny_model("qwen3_5_text"), torch.randint(2, 100, (1, 12))
    AccelerationFramework(STACK.with_name("fused-ops.yaml")).augmentation(ours)
    packing = {"position_ids": torch.arange(12)[None] % 7, "seq_idx": (torch.arange(12)[None] // 7).int()}
    found = ours(ids, use_cache=False, **packing).logits[:, 7:]
    torch.testing.assert_close(found, stock(ids[:, 7:]).logits, rtol=1e-4, atol=1e-4)


def test_llama_4_computes_only_routed_rows_and_no_full_logits():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 52, "head_dim": 12}
    (ours, stock, records), batch = twins("llama4_text", **sizes), padded_batch(random_examples(3))
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert (records()["experts"].calls, records()["lm_head"].calls) == (2, 1)


@pytest.mark.pretend_gpu(triton="off")
@pytest.mark.parametrize("library", ["fast", "slow", "wrong"])
def test_an_installed_library_is_used_only_if_it_is_right_and_faster(monkeypatch, library):
    clock, calls = [0], []

    def scan(x, name, seconds, factor=2.0):
        clock[0] += seconds
        calls.append(name)
        return x * factor

    monkeypatch.setattr(libraries, "is_installed", lambda name: True)
    monkeypatch.setattr(libraries.time, "perf_counter", lambda: clock[0])
    theirs = partial(scan, name="theirs", seconds=3 if library == "slow" else 1, factor=1.0 + (library != "wrong"))
    x = torch.ones(1, 4, 2, device="cuda")
    libraries.faster_of(partial(scan, name="ours", seconds=2), theirs, library, Segments.of_rows(1, 4), x)
    assert calls[-1] == ("theirs" if library == "fast" else "ours")
