"""The default plugins under other trainers, other losses and a plain loop."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from trainboost import AccelerationFramework
from trainboost_devtools.jobs import TinyJob, assert_like_one_process, assert_same_logs
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, gradients, train_for_updates, two_steps

each_family = pytest.mark.parametrize("family", ["llama", "mixtral"])


def defaults(family):
    return AccelerationFramework.from_defaults(tiny_model(family).config)


def ran(report):
    return {name for plugin in report.values() for name, record in plugin.patches.items() if record.active}


def job_for(folder, family):
    tiny_model(family).save_pretrained(folder / "model")
    return TinyJob(folder / "model", folder / "ours", defaults(family).configuration()["plugins"], lora_config)


def stock_and_ours(family, make_trainer):
    """Each one's updates, logs, and the patches that ran."""
    for framework in (None, defaults(family)):
        model = framework.augmentation(tiny_model(family))[0] if framework else tiny_model(family)
        trainer = make_trainer(model)
        if framework:
            framework.prepare(trainer)
        yield train_for_updates(trainer), trainer.state.log_history, framework and ran(framework.report())


@each_family
def test_plain_trainer(tmp_path, family):
    (outcome,) = assert_like_one_process(replace(job_for(tmp_path, family), plain_trainer=True), 1)
    assert {"lm_head", "lora", "unpadding"} <= ran(outcome.report)


@pytest.mark.parametrize(
    "option",
    [
        {"loss_type": "dft"},
        {"label_smoothing_factor": 0.2},
        {"completion_only_loss": False},
        {"assistant_only_loss": True},
        {"packing": True, "max_length": 64},
        {"padding_free": True, "max_length": None},
        {"neftune_noise_alpha": 5.0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_sft_trainers_other_losses(tmp_path, option):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n} + {n}?"}],
            "completion": [{"role": "assistant", "content": str(2 * n)}],
        }
        for n in (7**power for power in range(12))
    ]
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ message.content }}<end>",
        "{% if message.role == 'user' %}{{ message.content }}<end>"
        "{% else %}{% generation %}{{ message.content }}<end>{% endgeneration %}{% endif %}",
    )

    def make(model):
        args = SFTConfig(str(tmp_path), **two_steps(**option))
        return SFTTrainer(model, args, None, Dataset.from_list(rows), None, tokenizer, peft_config=lora_config())

    stock, ours = stock_and_ours("llama", make)
    assert_parity(ours[0], stock[0])
    assert_same_logs(ours[1], stock[1])
    assert {"lm_head", "lora", "rms_norm"} <= ours[2]


@each_family
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.one_each("family")
def test_dpo_trainer(tmp_path, family, lora):
    rows = [{"prompt": f"{n} + {n} =", "chosen": f" {2 * n}", "rejected": " no" * (n % 5)} for n in range(3, 99, 8)]

    def make(model):
        args, reference = DPOConfig(str(tmp_path), **two_steps()), None if lora else tiny_model(family, seed=1)
        data = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny_tokenizer()}
        return DPOTrainer(model, reference, args, **data, peft_config=lora_config() if lora else None)

    stock, ours = stock_and_ours(family, make)
    assert_parity(ours[0], stock[0])
    assert_same_logs(ours[1], stock[1])
    assert {"rms_norm", "unpadding", "shared_prefixes", *["lora"] * lora} <= ours[2]


@each_family
def test_a_hand_written_loop(family):
    updates, framework = [], defaults(family)
    for is_ours in (False, True):
        model = get_peft_model(tiny_model(family), lora_config())
        model = framework.augmentation(model)[0] if is_ours else model
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        start, optimizer = {n: p.detach().clone() for n, p in trained.items()}, torch.optim.SGD(trained.values(), 0.1)
        for step in range(2):
            batch = padded_batch(random_examples(4, seed=step, prefix=5))
            if step:  # a loss of its own, on the logits
                labels = batch.pop("labels")
                loss = torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels[:, 1:])
            else:
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        updates.append({name: each.detach() - start[name] for name, each in trained.items()})
    assert_parity(updates[1], updates[0])
    assert {"lora", "rms_norm", "unpadding"} <= ran(framework.report())


@each_family
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.one_each("family")
def test_evaluating_and_generating_during_training(tmp_path, family, checkpointing):
    answers, prompts = [], padded_batch(random_examples(2), side="left")

    class Generate(TrainerCallback):
        def on_evaluate(self, *args, model, **kwargs):
            options = {"max_new_tokens": 5, "do_sample": False, "use_cache": True}
            answers.append(model.generate(prompts["input_ids"], attention_mask=prompts["attention_mask"], **options))

    def make(model):
        options = {"eval_strategy": "steps", "eval_steps": 1, "activation_checkpointing": checkpointing}
        args, rows = SFTConfig(str(tmp_path), **two_steps(**options)), Dataset.from_list(random_examples(prefix=4))
        return SFTTrainer(
            model, args, None, rows, rows, tiny_tokenizer(), callbacks=[Generate()], peft_config=lora_config()
        )

    stock, ours = stock_and_ours(family, make)
    assert_parity(ours[0], stock[0])
    assert_same_logs(ours[1], stock[1])
    assert sum("eval_loss" in each for each in ours[1]) == 2
    torch.testing.assert_close(answers[2:], answers[:2])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_one_framework_serves_two_models(family):
    """As for a policy and its reference: each keeps its own state, and the report counts both."""
    framework, batch = AccelerationFramework.from_defaults(tiny_model(family).config), padded_batch(random_examples(4))

    def pair():
        first, second = tiny_model(family), tiny_model(family, num_hidden_layers=3)
        return get_peft_model(first, lora_config()), second

    def calls():
        return {name: each.calls for plugin in framework.report().values() for name, each in plugin.patches.items()}

    stock, ours = pair(), [framework.augmentation(model)[0] for model in pair()]
    for at in (0, 1, 0):
        before = calls()
        assert_parity(gradients(ours[at], batch), gradients(stock[at], batch))
        assert {"rms_norm", "unpadding", "lm_head"} <= {name for name, count in calls().items() if count > before[name]}
