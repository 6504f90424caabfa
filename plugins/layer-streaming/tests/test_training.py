"""LoRA on a streamed model learns what it learns on the resident one. Buffers are poisoned throughout."""

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, padded_batch, random_examples, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps
from trainboost_streaming.ops.reader import BlockReader

CONFIG = {"plugins": {"training": {"layer_streaming": {"resident_layers": 0}}}}


def adapted(model, config):
    torch.manual_seed(1)
    return get_peft_model(model, config).train()


def pair(folder, streamed, config):
    model, records = streamed(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return adapted(model, config()), adapted(stock, config()), records


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gpt2", "lfm2"])
def test_every_gradient_equals_stock_with_dropout(family, checkpoint, streamed):
    """Stock doesn't recompute, so it has one set of dropout masks. Ours must draw the same ones twice."""
    folder = checkpoint(family, **({"attn_pdrop": 0.2} if family == "gpt2" else {"attention_dropout": 0.2}))
    ours, stock, records = pair(folder, streamed, lambda: lora_config(lora_dropout=0.3))
    batch = padded_batch(random_examples(3))
    for _ in range(2):  # the second time, the prefetcher runs ahead from weight to weight
        assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert ours.is_gradient_checkpointing
    assert not stock.is_gradient_checkpointing
    assert not records()["streamed_weights"].fallbacks


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_expert_lora_equals_stock_and_reads_no_stack_whole(family, checkpoint, streamed, monkeypatch):
    monkeypatch.setattr("trainboost_streaming.patches.attention.SCORE_BYTES", 4 * 2000)
    ours, stock, records = pair(checkpoint(family), streamed, ADAPTATIONS["expert LoRA"])
    batch = {**padded_batch(random_examples(3)), "output_router_logits": family != "deepseek_v3"}
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert records()["expert_lora"].active
    assert not records()["streamed_weights"].fallbacks


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ],
    ids=["dora", "modules_to_save", "embeddings"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_other_adapters_equal_stock_and_open_in_stock_peft(options, checkpoint, streamed, tmp_path):
    ours, stock, _ = pair(checkpoint(), streamed, lambda: lora_config(**options))
    batch = padded_batch(random_examples(3))
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    ours.save_pretrained(tmp_path)
    opened = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32), tmp_path
    )
    torch.testing.assert_close(opened(**batch).loss, stock(**batch).loss)
    opened = PeftModel.from_pretrained(streamed(checkpoint())[0], tmp_path)
    torch.testing.assert_close(opened(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("bfloat16_method", ["native"], indirect=True)  # stock's own products
def test_autocast_gives_stocks_gradients_to_16_bit_precision(checkpoint, streamed, bfloat16_method):
    ours, stock, records = pair(checkpoint(), streamed, lora_config)
    found, expected = (
        gradients(each, padded_batch(random_examples(3)), autocast=torch.bfloat16) for each in (ours, stock)
    )
    assert all((found[name] - value).norm() <= 0.03 * value.norm() for name, value in expected.items())
    assert not records()["streamed_weights"].fallbacks


def test_backward_streams_in_reverse_and_is_read_ahead(checkpoint, streamed, monkeypatch):
    model, batch = adapted(streamed(checkpoint())[0], lora_config()), padded_batch(random_examples(3))
    names = {each.disk_view.stored: name for name, each in model.named_parameters() if hasattr(each, "disk_view")}
    asked, each_block = [], BlockReader.each_block

    def spy(reader, request, use):
        was_foreseen = bool(reader._reads) and reader._reads[0].block == request.blocks()[0]
        asked.append((names[request.stored], was_foreseen))
        each_block(reader, request, use)

    gradients(model, batch)
    monkeypatch.setattr(BlockReader, "each_block", spy)
    gradients(model, batch)
    layers = [int(name.split(".")[4]) for name, _ in asked if ".layers." in name]
    assert [layer for at, layer in enumerate(layers) if at == 0 or layers[at - 1] != layer] == [0, 1, 0]
    assert all(was_foreseen for _, was_foreseen in asked[1:])


def test_sft_trainer_updates_equal_stock(checkpoint):
    stock, ours = (
        train_two_steps(checkpoint(), random_examples(), config, lora_config(lora_dropout=0.2))
        for config in (None, CONFIG)
    )
    assert_parity(ours.updates, stock.updates)
    record = ours.report["StreamingPlugin"].patches["streamed_weights"]
    assert record.active
    assert not record.fallbacks
    assert ours.trainer.evaluate()["eval_loss"] == pytest.approx(stock.trainer.evaluate()["eval_loss"], rel=1e-5)


def test_a_resumed_run_equals_an_unbroken_one(checkpoint, tmp_path):
    def train(output, resume=None):
        framework = AccelerationFramework(CONFIG)
        settings = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        args = SFTConfig(tmp_path / output, **settings, use_cpu=True, bf16=False, report_to="none", disable_tqdm=True)
        model = framework.model_loader(str(checkpoint()), dtype=torch.float32)
        data, adapter = Dataset.from_list(random_examples(4)), lora_config(lora_dropout=0.2)
        trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tiny_tokenizer(), peft_config=adapter)
        framework.prepare(trainer)
        trainer.train(resume_from_checkpoint=resume)

    def saved(output, step):
        return load_file(tmp_path / output / f"checkpoint-{step}/adapter_model.safetensors")

    train("whole")
    train("resumed", str(tmp_path / "whole/checkpoint-1"))
    start = saved("whole", 1)
    assert_parity(*({key: saved(run, 3)[key] - start[key] for key in start} for run in ("resumed", "whole")))


def test_full_fine_tuning_is_refused(checkpoint, streamed):
    with pytest.raises(ConfigurationError, match="full fine-tuning"):
        train_two_steps(checkpoint(), random_examples(), CONFIG)
    model = streamed(checkpoint())[0].train()  # for a host that never asks for augmentation
    for trainable in (False, True):
        with pytest.raises(ConfigurationError, match="full fine-tuning"):
            model.requires_grad_(trainable)(**padded_batch(random_examples(2)))
