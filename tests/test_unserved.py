"""A model that can't be sped up trains as it did, and `boost` says so."""

import pytest
import torch
import transformers as tf

from trainboost import boost
from trainboost_kit.patching.watchers import hook_tables
from trainboost_kit.testing.models import padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import train_for_updates, two_steps

TEXT = padded_batch(random_examples(6))
SOUND = {"input_features": torch.linspace(-1, 1, 6 * 8 * 32).view(6, 8, 32), "labels": TEXT["labels"]}


def whisper():
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(vocab_size=131, d_model=8, num_mel_bins=8, max_source_positions=16, **sizes, **tokens)
    return tf.WhisperForConditionalGeneration(config)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 1)

    def forward(self, input_features, labels):
        return {"loss": self.linear(input_features).square().mean()}


class WithValueHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm, self.head = tiny_model("mixtral"), torch.nn.Linear(40, 1)
        self.config = self.lm.config

    def forward(self, input_ids, attention_mask, labels):
        output = self.lm(input_ids, attention_mask, labels=labels, output_hidden_states=True)
        return {"loss": output.loss + self.head(output.hidden_states[-1]).square().mean()}


@pytest.mark.parametrize("configuration", [None, "configs/default.yaml"])
@pytest.mark.parametrize(
    ("make", "batch", "reason"),
    [
        (whisper, SOUND, "doesn't read text"),
        (Plain, SOUND, "not a transformers model"),
        (WithValueHead, TEXT, "not a transformers model"),
    ],
    ids=["whisper", "plain", "wrapper"],
)
@pytest.mark.one_each("reason", "configuration")
def test_it_is_left_untouched(tmp_path, pytestconfig, make, batch, reason, configuration):
    def make_trainer():
        torch.manual_seed(0)
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return tf.Trainer(make(), tf.TrainingArguments(tmp_path, **two_steps()), train_dataset=rows)

    def state(trainer):
        modules = [(*vars(each), *map(len, hook_tables(each))) for each in trainer.model.modules()]
        return modules, len(trainer.callback_handler.callbacks), "compute_loss" in vars(trainer)

    ours, stock = make_trainer(), make_trainer()
    with pytest.warns(UserWarning, match=f"can't speed up this model.*{reason}") as said:
        framework = boost(ours, configuration and pytestconfig.rootpath / configuration)
    assert len(said) == 1
    assert reason in str(framework.report())
    assert state(ours) == state(stock)
    updates = [tf.set_seed(0) or train_for_updates(trainer) for trainer in (ours, stock)]
    torch.testing.assert_close(*updates, rtol=0, atol=0)
