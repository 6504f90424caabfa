"""Single calls of a patched model."""

import copy
import random

import pytest
import torch
from peft import get_peft_model
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import add_fused_lm_head

from trainboost_devtools.hooks import unnoticed
from trainboost_kit.testing.models import (
    FAMILIES,
    PAD,
    enable_checkpointing,
    lora_config,
    padded_batch,
    random_examples,
    tiny_model,
)
from trainboost_kit.testing.parity import assert_parity, gradients

EXAMPLES = random_examples(3, prefix=8)


def tokens_seen(model, name="model.layers.0.mlp.up_proj"):
    seen = []
    note = unnoticed(lambda module, args: seen.append(args[0].shape[:-1].numel()))
    model.get_submodule(name).register_forward_pre_hook(note)
    return seen


def packed(examples):
    return DataCollatorForLanguageModeling(PAD, padding_free=True)(examples)


@pytest.mark.parametrize("seed", range(40))
def test_random_lengths_sides_and_prefixes(unpad, seed):
    draw = random.Random(seed)
    rows = []
    for _ in range(draw.randint(1, 6)):
        # A branch off any earlier row, at any point: nested prefixes, whole copies, and rows inside other rows.
        stem = draw.choice([[], *rows])
        rows.append(
            (stem[: draw.randint(0, len(stem) + 2)] + draw.choices(range(2, 9), k=draw.choice([0, 1, 5, 30]))) or [2]
        )
    rows.append([3, 4, 5])
    examples = [
        {"input_ids": row, "labels": [-100, *(draw.choice([t, t, -100]) for t in row[1:-1]), row[-1]][: len(row)]}
        for row in rows
    ]
    batch = padded_batch(examples, draw.choice(["left", "right"]))
    if draw.random() < 0.5:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    family, as_trl = draw.choice(list(FAMILIES)), draw.random() < 0.5
    stock, ours = tiny_model(family), tiny_model(family)
    records = unpad(ours)
    if as_trl:
        add_fused_lm_head(stock), add_fused_lm_head(ours)
        batch["fused_lm_head"] = True
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["unpadding"].calls == 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_outputs_come_back_in_the_callers_shape(unpad, side):
    stock, ours, batch = tiny_model("mixtral"), tiny_model("mixtral"), padded_batch(EXAMPLES, side)
    records = unpad(ours)
    found, expected = (model(**batch, output_router_logits=True) for model in (ours, stock))
    for pick in (lambda out: out.logits, lambda out: out.router_logits[1]):
        torch.testing.assert_close(pick(found), pick(expected), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)
    assert records()["unpadding"].calls == 1


def test_padding_prefixes_and_unread_tokens_cost_no_work(unpad):
    model, batch = tiny_model(), padded_batch(EXAMPLES)
    unpad(model)
    add_fused_lm_head(model)
    first, last = tokens_seen(model), tokens_seen(model, "model.layers.1.mlp.up_proj")
    model(**batch)
    distinct = batch["attention_mask"].sum() - 2 * 8
    assert first[-1] == last[-1] == distinct
    model(**batch, fused_lm_head=True)
    assert (first[-1], last[-1]) == (distinct - 3, (batch["labels"] != -100).sum())


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("extras", ["collator's hints", "positions only", "all-ones mask"])
def test_changing_one_document_changes_no_other(unpad, family, extras, backend):
    """Stock fails this with an all-ones mask, or with the cache on, as it is by default."""
    model, batch = tiny_model(family), packed(random_examples(3))
    unpad(model)
    if extras != "collator's hints":
        batch = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
    if extras == "all-ones mask":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    middle = (batch["position_ids"] == 0).cumsum(1) == 2
    before = model(**batch).logits
    after = model(**{**batch, "input_ids": batch["input_ids"].masked_fill(middle, 77)}).logits
    torch.testing.assert_close(after[~middle], before[~middle])
    assert not torch.allclose(after[middle], before[middle])


@pytest.mark.parametrize("layout", [padded_batch, packed])
def test_no_last_token_learns_to_predict_the_next_document(unpad, layout):
    """Every token has a label, so any prediction across a boundary would change the gradients."""
    examples = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in EXAMPLES]
    model = tiny_model()
    unpad(model)
    alone = [gradients(tiny_model(), {**padded_batch([each]), "num_items_in_batch": 50}) for each in examples]
    expected = {name: sum(each[name] for each in alone) for name in alone[0]}
    assert_parity(gradients(model, {**layout(examples), "num_items_in_batch": 50}), expected)


def test_a_window_holds_inside_a_packed_row(unpad, backend):
    """Two layers with a window of six reach ten tokens back."""
    model, ids = tiny_model("mistral"), torch.arange(2, 42)[None]
    unpad(model)
    logits = [model(input_ids=x, position_ids=(ids - 2) % 20).logits[0] for x in (ids, ids.masked_fill(ids == 22, 99))]
    assert ((logits[0] - logits[1]).abs().amax(1) > 1e-5).nonzero()[:, 0].tolist() == list(range(20, 31))


def own_mask(batch):
    length = batch["input_ids"].shape[1]
    return {**batch, "attention_mask": torch.ones(3, 1, length, length, dtype=torch.bool)}


def holed(batch):
    batch["attention_mask"][:, 2] = 0
    return batch


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (own_mask, "not one number for each token"),
        (lambda batch: {**batch, "labels": batch["input_ids"]}, "predicted from a padded position"),
        (holed, "span padding"),
        (lambda batch: {**batch, "token_type_ids": batch["input_ids"]}, "has token_type_ids"),
        (lambda batch: {**batch, "attention_mask": None, "position_ids": batch["input_ids"].cumsum(1)}, "skip forward"),
    ],
    ids=["4D mask", "labelled padding", "hole", "unknown tensor", "gaps"],
)
def test_what_flattening_would_change_runs_stock(unpad, change, reason):
    model, batch = tiny_model("mistral"), change(padded_batch(EXAMPLES))
    records = unpad(model)
    assert_parity(gradients(model, batch), gradients(tiny_model("mistral"), batch))
    assert not records()["unpadding"].active
    assert reason in str(records()["unpadding"])


@pytest.mark.parametrize("variant", ["hole", "embeddings"])
def test_holes_and_embeddings_are_flattened(unpad, variant):
    model, batch = tiny_model(), padded_batch(EXAMPLES)
    records = unpad(model)
    if variant == "hole":
        holed(batch)
    else:
        batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 40)
    assert_parity(gradients(model, batch), gradients(tiny_model(), batch))
    assert (records()["unpadding"].active, records()["shared_prefixes"].active) == (True, variant == "hole")


def test_with_nothing_to_remove_and_no_faster_kernel_the_call_is_stocks(unpad, monkeypatch):
    monkeypatch.setenv("TRAINBOOST_BACKEND", "reference")
    model, ids = tiny_model(), torch.arange(2, 62).view(3, 20)
    records = unpad(model)
    assert torch.equal(model(input_ids=ids, labels=ids).logits, tiny_model()(input_ids=ids).logits)
    assert "under 2% padding" in str(records()["unpadding"])


def test_generation_saving_and_other_models_are_untouched(unpad, tmp_path):
    model, batch = tiny_model(), padded_batch(EXAMPLES, "left")
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "max_new_tokens": 5}
    records = unpad(model)
    enable_checkpointing(model)
    gradients(model, batch)
    for use_cache in (True, False):
        assert torch.equal(model.eval().generate(**inputs, use_cache=use_cache), tiny_model().eval().generate(**inputs))
    assert records()["unpadding"].calls == 1
    assert all(module.config is model.config for module in model.modules() if hasattr(module, "config"))
    model.save_pretrained(tmp_path)
    assert model.config._attn_implementation == "sdpa"
    assert "trainboost" not in (tmp_path / "config.json").read_text()


def test_a_copy_uses_its_own_weights(unpad):
    model, batch = tiny_model(), padded_batch(EXAMPLES)
    unpad(model)
    twin = copy.deepcopy(model)
    twin.load_state_dict(tiny_model(seed=1).state_dict())
    assert_parity(gradients(twin, batch), gradients(tiny_model(seed=1), batch))


def test_a_model_that_mixes_tokens_elsewhere_is_caught_by_the_first_check(unpad):
    stock, ours, batch = tiny_model(), tiny_model(), padded_batch(EXAMPLES)
    for model in (stock, ours):
        model.model.layers[0].mlp.register_forward_hook(unnoticed(lambda module, args, out: out + out.cumsum(1) / 10))
    records = unpad(ours)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["unpadding"].left == {"model": "a flat batch changes its outputs"}


def test_chunked_attention_is_not_taken_for_a_window():
    from transformers.masking_utils import chunked_causal_mask_function

    from trainboost_kit.patching.patches import LeaveStock
    from trainboost_padding_free.patches.interface import _mask

    with pytest.raises(LeaveStock, match="neither causal nor"):
        _mask(chunked_causal_mask_function(64, torch.zeros(1, dtype=torch.long)), local_size=64)


def test_adapters_that_differ_by_row_run_stock(unpad):
    invocation = EXAMPLES[0]["input_ids"][2:4]
    stock, ours = (get_peft_model(tiny_model(), lora_config(alora_invocation_tokens=invocation)) for _ in range(2))
    records, batch = unpad(ours), padded_batch(EXAMPLES[:2])
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert "row to row" in str(records()["unpadding"])


def test_a_later_adapters_dropout_is_seen(config, unpad):
    config["plugins"]["training"]["attention"]["padding_free"]["share_under_dropout"] = False
    model, batch = get_peft_model(tiny_model(), lora_config()), padded_batch(EXAMPLES)
    records = unpad(model)
    model(**batch)
    model.add_adapter("later", lora_config(lora_dropout=0.5))
    model.set_adapter("later")
    model(**batch)
    assert (records()["unpadding"].calls, records()["shared_prefixes"].calls) == (2, 1)


def test_text_in_a_multimodal_model(unpad):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=tiny_model("gemma3_text").config.to_dict(), vision_config=vision)
    stock = Gemma3ForConditionalGeneration(config)
    ours, batch = copy.deepcopy(stock), padded_batch(EXAMPLES)
    records = unpad(ours)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["shared_prefixes"].active


@pytest.mark.parametrize(("family", "is_shared"), [("llama", True), ("gpt2", False)])
def test_left_padded_rows_share_a_prefix_unless_positions_are_learned(unpad, family, is_shared):
    stock, ours = tiny_model(family), tiny_model(family)
    examples = [{name: each[: 14 + row] for name, each in random_examples(1, prefix=20)[0].items()} for row in range(3)]
    batch = padded_batch([{**each, "labels": [-100] * 9 + each["input_ids"][9:]} for each in examples], "left")
    records = unpad(ours)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["shared_prefixes"].calls == is_shared
