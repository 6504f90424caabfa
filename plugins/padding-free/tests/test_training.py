"""Whole training runs, against stock."""

import pytest
import torch

from trainboost import UnsupportedModelError
from trainboost_kit.testing.models import FAMILIES, lora_config, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, train_two_steps


def race(config, family="llama", adapter=None, prefix=9, model=None, **arguments):
    """Trains stock and ours, asserts that they agree, and gives our records."""
    stock, ours = (
        train_two_steps(
            tiny_model(family, **model or {}), random_examples(prefix=prefix), each, adapter and adapter(), **arguments
        )
        for each in (None, config)
    )
    assert_parity(ours.updates, stock.updates)
    for our_log, stock_log in zip(ours.logs, stock.logs, strict=True):
        for key in stock_log.keys() & {"loss", "eval_loss", "entropy", "aux_loss", "num_tokens"}:
            assert our_log[key] == pytest.approx(stock_log[key], rel=1e-4), key
    return ours.report["PaddingFreePlugin"].patches


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_each("family")
def test_updates_equal_stocks(config, family, checkpointing, share, merge):
    """These documents are longer than the windows of Mistral and Gemma."""
    config["plugins"]["training"]["attention"]["padding_free"] = {"share_prefixes": share, "merge_microbatches": merge}
    records = race(config, family, activation_checkpointing=checkpointing)
    names = ["unpadding", *["shared_prefixes"] * share, *["merging"] * merge]
    assert {name: record.calls for name, record in records.items()} == dict.fromkeys(names, 2 if merge else 4)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "cohere", "gpt2", "gpt_neox", "gpt_oss", "mixtral", "olmo2"])
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.slow
def test_windows_caps_sinks_learned_positions_and_experts(config, family, backend, merge):
    config["plugins"]["training"]["attention"]["padding_free"]["merge_microbatches"] = merge
    records = race(config, family, lora_config)
    assert records["shared_prefixes"].calls == (2 if merge else 4)
    assert records["unpadding"].backend == backend


@pytest.mark.parametrize(
    "arguments",
    [
        {"padding_free": True, "max_length": None},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 64},
        {"packing": True, "max_length": 64, "per_device_train_batch_size": 2},
        {"eval_strategy": "steps", "eval_steps": 1},
        {"label_smoothing_factor": 0.1},
        {"loss_type": "dft"},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=lambda arguments: list(arguments)[-1],
)
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.slow
def test_the_trainers_other_options(config, arguments, merge):
    config["plugins"]["training"]["attention"]["padding_free"]["merge_microbatches"] = merge
    records = race(config, "mistral", lora_config, **arguments)
    assert records["shared_prefixes"].active
    assert not records["unpadding"].fallbacks


def test_neftune_keeps_its_noise_and_stops_sharing(config):
    records = race(config, neftune_noise_alpha=5.0)
    assert (records["unpadding"].calls, records["shared_prefixes"].calls) == (4, 0)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic", "factor": 4.0}, {"rope_type": "longrope", "factor": 4.0}], ids=str
)
def test_rope_that_follows_the_padded_length(config, rope):
    factors = {"short_factor": [1.0] * 5, "long_factor": [3.0] * 5, "original_max_position_embeddings": 40}
    parameters = {"rope_theta": 100.0, **rope, **(factors if rope["rope_type"] == "longrope" else {})}
    model = {"rope_parameters": parameters, "max_position_embeddings": 160 if "long_factor" in parameters else 40}
    assert race(config, model=model, pad_to_multiple_of=64)["unpadding"].calls == 4


def test_a_stateful_model_stays_stock_and_says_so(config):
    records = race(config, "lfm2")
    assert not records["unpadding"].active
    assert "convolutional state" in str(records["unpadding"])


@pytest.mark.parametrize("family", ["lfm2", "mamba", "rwkv"])
def test_a_stateful_model_is_refused_packed_rows_unless_it_resets(unpad, family):

    model = tiny_model(family)
    unpad(model)
    ids = torch.arange(2, 10)[None]
    with pytest.raises(UnsupportedModelError, match="carries state"):
        model(input_ids=ids, labels=ids, position_ids=ids % 4)


def test_trls_head_scores_only_labelled_tokens_and_only_in_our_model(config, monkeypatch):
    from trl.trainer.utils import _ChunkedLogProbFunction as head

    def rows_scored(each):
        rows = []
        monkeypatch.setattr(head, "apply", lambda hidden, *rest: rows.append(len(hidden)) or apply(hidden, *rest))
        train_two_steps(tiny_model(), examples, each, None)
        return sum(rows)

    apply, examples = head.apply, random_examples(prefix=9)
    before, ours, after = rows_scored(None), rows_scored(config), rows_scored(None)
    assert 0 < ours < before == after
