import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps


@pytest.fixture
def batch():
    return padded_batch(random_examples(3))


SUPPORT = torch.tensor([2, 40, -1])  # the label, another token, and padding


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_plain_trainer_trains_and_evaluates_like_stock(fuse, family, tmp_path):
    """With unequal label counts, logit scaling and soft-capping."""

    def run(model):
        options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
        args = TrainingArguments(tmp_path, max_steps=2, optim="sgd", use_cpu=True, save_strategy="no", **options)
        data, start = Dataset.from_list(random_examples()), {n: p.clone() for n, p in model.named_parameters()}
        trainer = Trainer(model, args, DataCollatorForSeq2Seq(tiny_tokenizer()), data)
        trainer.train()
        return {n: p.detach() - start[n] for n, p in model.named_parameters()}, trainer.predict(data)

    ours = tiny_model(family)
    records = fuse(ours)
    (updates, found), (stock_updates, expected) = run(ours), run(tiny_model(family))
    assert_parity(updates, stock_updates)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert found.predictions == pytest.approx(expected.predictions, abs=1e-4)
    assert (records()["lm_head"].calls, records()["cross_entropy"].calls) == (4, 2)


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
@pytest.mark.parametrize("trl", [False, True])
def test_shift_labels_a_bias_and_the_balancing_loss(fuse, batch, family, trl):

    def build():
        model = tiny_model(family, output_router_logits=family == "mixtral")
        model.lm_head.bias = torch.nn.Parameter(torch.randn(len(model.lm_head.weight)))
        if trl:
            add_fused_lm_head(model)
        return model

    batch |= {"shift_labels": batch["labels"].roll(3, 1), "num_items_in_batch": 41}
    batch |= {"fused_lm_head": True} if trl else {}
    ours = build()
    records = fuse(ours)
    assert_parity(gradients(ours, batch), gradients(build(), batch))
    assert records()["lm_head"].calls == 1


def test_a_batch_with_no_label_gives_a_finite_zero(fuse, batch):
    model = tiny_model()
    fuse(model)
    batch["labels"][:] = -100
    assert model(**batch).loss.item() == 0
    found = gradients(model, batch)
    assert len(found) == len(list(model.parameters()))
    assert not any(gradient.any() for gradient in found.values())


def test_skipped_logits_are_stocks_when_they_are_read(fuse, batch):
    model = tiny_model()
    expected = model(**batch).logits
    records = fuse(model)
    torch.testing.assert_close(model(**batch).logits, expected)
    torch.testing.assert_close(model(**batch, return_dict=False)[1], expected)
    torch.testing.assert_close(model(batch["input_ids"], batch["attention_mask"]).logits, expected)
    torch.testing.assert_close(model.eval()(**batch).logits, expected)
    assert records()["lm_head"].calls == 1


def test_an_error_leaves_the_head_whole(fuse, batch):
    model = tiny_model()
    fuse(model)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model(**{**batch, "labels": batch["labels"].abs() + 1000})
    assert model.lm_head(torch.ones(1, 2, 40)).shape == (1, 2, 131)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"temperature": 0.9}, {}),
        ({"cast_lm_head_to_fp32": True}, {}),
        ({"outputs": ("log_probs", "mean_logits", "log_sum_sq_probs")}, {}),
        ({"temperature": 0.7}, {"support_ids": torch.arange(12).view(2, 6, 1) * torch.tensor([1, 3, 0]) + SUPPORT}),
        ({}, {"score_ids": torch.ones(2, 6, 2).long()}),
    ],
)
def test_what_other_trainers_ask_of_the_head(fuse, options, arguments):
    stock, ours, ids = tiny_model("gemma2"), tiny_model("gemma2"), torch.arange(2, 14).view(2, 6)
    records, results = fuse(ours), []
    for model in (ours, stock):
        add_fused_lm_head(model, **options)
        results.append(model(ids, labels=ids, fused_lm_head=True, **arguments))
        (results[-1].log_probs * torch.arange(5)).sum().backward()
    torch.testing.assert_close({name: results[0][name] for name in results[1]}, dict(results[1]), rtol=1e-4, atol=1e-5)
    assert_parity(*({name: each.grad for name, each in model.named_parameters()} for model in (ours, stock)))
    assert records()["lm_head"].active == ("score_ids" not in arguments)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_custom_loss_function_is_kept(fuse, batch, when):
    model = tiny_model()
    if when == "after":
        fuse(model)
    model.loss_function = lambda logits, **kwargs: logits.square().mean()
    if when == "before":
        fuse(model)
    torch.testing.assert_close(model(**batch).loss, tiny_model()(**batch).logits.square().mean())


@pytest.mark.parametrize("change", ["logits", "loss"])
def test_a_model_that_does_more_is_left_alone(fuse, batch, change):
    class Unusual(type(tiny_model())):
        def forward(self, labels=None, **kwargs):
            output = super().forward(**kwargs)
            if change == "logits":
                output.logits = output.logits.clamp(max=3)
            if labels is not None:
                output.loss = self.loss_function(output.logits, labels, 131) * (1.1 if change == "loss" else 1)
            return output

    stock, ours = tiny_model(), tiny_model()
    stock.__class__ = ours.__class__ = Unusual
    records = fuse(ours)
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert not records()["lm_head"].active


def test_an_adapter_on_the_head_trains(fuse, batch):
    stock, ours = (get_peft_model(tiny_model(), lora_config(target_modules=["lm_head", "q_proj"])) for _ in range(2))
    records = fuse(ours)
    found = gradients(ours, batch)
    assert_parity(found, gradients(stock, batch))
    assert any("lm_head.lora_B" in name for name in found)
    assert "the head is adapted" in str(records()["lm_head"])


def test_sft_trainer_still_refuses_an_adapter_on_the_head(config):
    with pytest.raises(ValueError, match="lm_head"):
        train_two_steps(tiny_model(), random_examples(), config, lora_config(target_modules=["lm_head"]))
