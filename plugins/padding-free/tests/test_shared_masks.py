"""Rows that share a prefix share its dropout masks, where that leaves the expected gradient stock's."""

import pytest
import torch
from peft import get_peft_model
from trl import DPOConfig, SFTConfig
from trl.trainer.utils import add_fused_lm_head

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import train_two_steps

BATCH = padded_batch(random_examples(4, prefix=20))


def adapted(lora_dropout=0.3, **model):
    return get_peft_model(tiny_model(**model), lora_config(lora_dropout=lora_dropout)).train()


def sample_gradients(model, seed, draws=150):
    torch.manual_seed(seed)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = (torch.autograd.grad(model(**BATCH).loss, trainable) for _ in range(draws))
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in grads])


def largest_t(first, second):
    """Welch's statistic, at the parameter whose means differ most."""
    error = (first.var(0) / len(first) + second.var(0) / len(second)).sqrt()
    return ((first.mean(0) - second.mean(0)) / error).abs().max()


@pytest.mark.parametrize("others", [{}, {"attention_dropout": 0.3}], ids=str)
@pytest.mark.slow
def test_the_expected_gradient_is_stocks(unpad, others):
    ours, stock = adapted(**others), sample_gradients(adapted(**others), seed=1)
    records = unpad(ours)
    # Over these few thousand parameters, chance passes 5 about once in 300 seeds.
    assert largest_t(sample_gradients(ours, seed=2), stock) < 5
    assert records()["shared_prefixes"].calls == 150
    assert largest_t(sample_gradients(adapted(0.1, **others), seed=3), stock) > 5, "the test sees a wrong rate"


def test_the_masks_are_shared_and_drawn_afresh(unpad):
    unpad(model := adapted())
    first, second = (model(**BATCH).logits[:, :20] for _ in range(2))
    assert torch.equal(first[0], first[1])
    assert not torch.allclose(first[0], second[0])


@pytest.mark.parametrize(("wanted", "calls"), [(True, 2), (False, 0)])
@pytest.mark.parametrize(("adapter", "model"), [({"lora_dropout": 0.1}, {}), ({}, {"attention_dropout": 0.1})])
def test_supervised_tuning_shares_unless_told_not_to(config, adapter, model, wanted, calls):
    if not wanted:
        config["plugins"]["training"]["attention"]["padding_free"]["share_under_dropout"] = False
    run = train_two_steps(tiny_model(**model), random_examples(prefix=9), config, lora_config(**adapter))
    records = run.report["PaddingFreePlugin"].patches
    assert (records["unpadding"].calls, records["shared_prefixes"].calls) == (2, calls)
    assert ("share_under_dropout is off" in str(records["shared_prefixes"])) != wanted


@pytest.mark.parametrize(("arguments", "calls"), [(SFTConfig, 1), (DPOConfig, 0), (None, 0)])
def test_scores_share_only_for_the_supervised_trainer(config, arguments, calls, tmp_path):
    framework, model = AccelerationFramework(config), adapted()
    framework.augmentation(model, arguments and arguments(tmp_path, bf16=False, use_cpu=True))
    add_fused_lm_head(model.get_base_model())
    model(**BATCH, fused_lm_head=True)
    assert framework.report()["PaddingFreePlugin"].patches["shared_prefixes"].calls == calls


def test_a_trainer_with_a_loss_of_its_own_does_not_share(config, tmp_path):
    from transformers import Trainer, TrainingArguments

    class TwoPasses(Trainer):
        def compute_loss(self, *args, **kwargs):
            raise NotImplementedError

    for kind, calls in ((Trainer, 1), (TwoPasses, 0)):
        framework, model = AccelerationFramework(config), adapted()
        framework.augmentation(model, args := TrainingArguments(tmp_path, use_cpu=True))
        framework.prepare(kind(model, args))
        model(**BATCH)
        assert framework.report()["PaddingFreePlugin"].patches["shared_prefixes"].calls == calls


def test_a_call_without_labels_or_with_a_balancing_loss_does_not_share(unpad):
    model = get_peft_model(tiny_model("mixtral"), lora_config(lora_dropout=0.3, target_modules=["q_proj"])).train()
    records = unpad(model)
    model(input_ids=BATCH["input_ids"][:, :22], use_cache=False)
    model(**BATCH, output_router_logits=True)
    assert (records()["unpadding"].calls, records()["shared_prefixes"].calls) == (2, 0)
