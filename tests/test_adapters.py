"""What was trained is what `generate`, `merge`, `quantize` and a second run open."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trl import SFTTrainer

from trainboost_kit.models.saved import SavedModel
from trainboost_kit.testing.models import VOCAB, lora_config, tiny_model, tiny_tokenizer

IDS = torch.arange(3, 12)[None]
LEARN = "--use_peft --lora_target_modules all-linear --lora_dropout 0 --learning_rate 0.02 --save_strategy no"


def save_base(family="llama", template=True, **config):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if template else None
    for part in (tiny_model(family, **{"hidden_size": 32, "intermediate_size": 64, **config}), tokenizer):
        part.save_pretrained("base")


def write_pairs(answer):
    Path("qa.jsonl").write_text("".join(json.dumps({"question": q, "answer": answer}) + "\n" for q in "abcd"))


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits


def assert_merges_to(command, expected, ids=IDS, adapter="run", kind=AutoModelForCausalLM):
    shutil.rmtree("merged", ignore_errors=True)
    printed = command(f"merge --model {adapter} --output merged --dtype float32")
    torch.testing.assert_close(logits(kind.from_pretrained("merged"), ids), expected, rtol=1e-3, atol=1e-3)
    return printed


@pytest.fixture
def trained(monkeypatch):
    """Has the model of the last run, as its trainer left it."""
    models, stock = [], SFTTrainer.train
    monkeypatch.setattr(SFTTrainer, "train", lambda self, **more: (stock(self, **more), models.append(self.model))[0])
    return models


@pytest.mark.slow
def test_a_base_model_is_prompted_as_it_was_trained(command):
    save_base(template=False)
    write_pairs("ok")
    assert "answer: ok" in command(
        f"train --model base --data qa.jsonl {LEARN} --max_steps 25 --output run --sample_prompt a"
    )
    command("merge --model run --output merged")
    Path("text.txt").write_text("a\nok" * 40)
    command("quantize --model run --data text.txt --bits 8 --max_length 8 --samples 8 --eval_samples 0 --output small")
    for name in ("run", "merged", "small"):
        assert command(f"generate --model {name} --prompt a --max_new_tokens 6").splitlines()[0] == "ok"


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("spare", "flags"), [(0, ""), (13, ""), (0, "--load_in_4bit")], ids=["exact", "padded", "4 bits"]
)
@pytest.mark.one_each("spare", "flags")
def test_added_tokens_train_their_own_rows_and_no_others(command, trained, family, spare, flags):
    save_base(family, vocab_size=VOCAB + spare)
    write_pairs("<yes>")
    command(f"train --model base --data qa.jsonl {LEARN} --max_steps 25 --output run --add_tokens <yes> {flags}")
    assert command("generate --model run --prompt a --max_new_tokens 6").splitlines()[0] == "<yes>"
    ids = torch.tensor([[5, VOCAB, 7]])
    assert_merges_to(command, logits(trained[0], ids), ids)
    before, after = (AutoModelForCausalLM.from_pretrained(name) for name in ("base", "merged"))
    for end in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, end)().weight for model in (before, after))
        assert (len(new), torch.equal(new[:VOCAB], old[:VOCAB])) == (VOCAB + max(spare, 1), True)
        assert not torch.allclose(new[VOCAB], old[VOCAB] if spare else old.mean(0), atol=1e-2)
    stock = AutoModelForCausalLM.from_pretrained("base")
    stock.resize_token_embeddings(len(new))
    if not flags:
        torch.testing.assert_close(
            logits(PeftModel.from_pretrained(stock, "run"), ids), logits(after, ids), rtol=1e-3, atol=1e-3
        )


@pytest.mark.slow
def test_a_base_model_that_is_given_a_template_learns_to_stop_or_is_told_how(command):
    save_base(template=False)
    write_pairs("ok")
    Path("t.jinja").write_text(tiny_tokenizer().chat_template.replace("<end>", "<eot>"))
    job = f"train --model base --data qa.jsonl {LEARN} --chat_template_path t.jinja --overwrite --output run"
    assert "name the text that ends them in --add_tokens" in command(f"{job} --max_steps 1")
    assert "stop" not in command(f"{job} --max_steps 25 --add_tokens <eot>").partition("rows:")[0]
    command("merge --model run --output merged")
    assert VOCAB in transformers.GenerationConfig.from_pretrained("merged").eos_token_id
    assert command("generate --model run --prompt a --max_new_tokens 6").splitlines()[0] == "ok"
    Path("t.jinja").write_text(tiny_tokenizer().chat_template.replace("<end>", "<unk>"))
    assert "add --add_tokens '<unk>'" in command(f"{job} --max_steps 1")


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
@pytest.mark.parametrize("rows", [VOCAB, 320], ids=["padded", "trimmed"])
@pytest.mark.one_each("family")
def test_the_vocabulary_of_a_cloned_template_opens_at_its_size(command, trained, rows, family):
    save_base(family, template=False, vocab_size=rows)
    tiny_tokenizer().save_pretrained("instruct")
    command(f"train --model base --data sums.jsonl {LEARN} --chat_template_path instruct --max_steps 2 --output run")
    assert_merges_to(command, expected := logits(trained[0]))
    Path("run/trainboost_trained.json").unlink()  # as any other program leaves it
    assert_merges_to(command, expected)
    assert expected.shape[-1] == 192
    assert "changes its base's vocabulary" in command("generate --model run --prompt a --memory_budget 1GiB", status=2)


@pytest.mark.parametrize("flags", ["", "--load_in_4bit", "--add_tokens <x>"])
def test_an_adapter_goes_on_training_from_where_it_was(command, flags):
    save_base()
    first = command(
        f"train --model base --data sums.jsonl {LEARN} --eval_data sums.jsonl --max_steps 3 --output one {flags}"
    )
    second = command(
        "train --model one --data sums.jsonl --eval_data sums.jsonl --learning_rate 0.01 --max_steps 2 --output two"
    )
    (_, ended), (began, after) = (re.findall(r"held-out loss: (\S+)", each) for each in (first, second))
    assert float(after) < float(began) == float(ended)
    assert json.loads(Path("two/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        Path("base").resolve()
    )
    assert Path("two/trainboost_base.json").exists() == ("4bit" in flags)
    assert "from those recorded" in command("merge --model two --output merged")
    assert "has --lora_r 16" in command("train --model one --data sums.jsonl --lora_r 4", status=2)
    assert "further training" in command("train --model one --data sums.jsonl --lora_target_modules q_proj", status=2)
    save_base(seed=1)
    assert "are not those that" in command(f"train --model one --data sums.jsonl {LEARN}", status=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_merge_is_checked_against_the_trained_model(command, dtype):
    save_base()
    command(f"train --model base --data sums.jsonl {LEARN} --max_steps 3 --output run --dtype {dtype}")
    command("merge --model run --output merged")
    config = Path("run/adapter_config.json")
    config.write_text(config.read_text().replace('"lora_alpha": 32', '"lora_alpha": 16'))
    assert "doesn't give the logits that were recorded" in command("merge --model run --output other", status=2)
    save_base(seed=1)
    assert "not those that the adapter was trained on" in command("merge --model run --output other", status=2)


def test_whole_modules_are_merged_as_they_were_trained_on_a_16_bit_checkpoint(command, trained):
    save_base(dtype=torch.bfloat16)
    command(f"train --model base --data sums.jsonl {LEARN} --lora_modules_to_save lm_head --max_steps 2 --output run")
    assert_merges_to(command, logits(trained[0]))


@pytest.mark.parametrize("fault", ["missing", "unused", "whole module missing"])
def test_a_missing_or_unused_tensor_is_an_error(command, fault):
    save_base()
    get_peft_model(
        AutoModelForCausalLM.from_pretrained("base"), lora_config(modules_to_save=["lm_head"])
    ).save_pretrained("run")
    tensors = load_file("run/adapter_model.safetensors")
    name = next(name for name in tensors if ("lm_head" if "whole" in fault else "layers.1") in name)
    tensor = tensors.pop(name)
    if fault == "unused":
        tensors |= {name: tensor, name.replace("layers.1", "layers.7"): tensor.clone()}
    save_file(tensors, "run/adapter_model.safetensors")
    for line in ("merge --output merged", "generate --prompt a", "train --data sums.jsonl"):
        assert "doesn't fit its base" in command(f"{line} --model run", status=2)


@pytest.mark.parametrize("start", ["pissa", "olora", "pissa_niter_2"])
def test_an_initialisation_that_changes_the_base_merges_rightly_or_is_refused(command, start):
    save_base(dtype=torch.bfloat16)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained("base", dtype="float32"), lora_config(init_lora_weights=start)
    )
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained("run")
    if "niter" in start:
        assert "can't be repeated" in command("merge --model run --output merged", status=2)
    else:
        assert_merges_to(command, logits(model))


def test_a_model_with_a_vision_tower_opens_in_the_class_that_was_trained(command, trained):
    text = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    whole = transformers.Qwen3_5ForConditionalGeneration
    for part in (whole(transformers.Qwen3_5Config(text_config=text, vision_config=vision)), tiny_tokenizer()):
        part.save_pretrained("base")
    job = "train --data sums.jsonl --use_peft --lora_target_modules q_proj down_proj --learning_rate 0.02 --max_steps 2"
    command(f"{job} --model base --output run")
    command(f"{job} --model base --output text --load_in_4bit")
    command(f"{job} --model run --output streamed --memory_budget 1GiB")
    assert_merges_to(command, logits(trained[1]), adapter="text")
    assert_merges_to(command, logits(trained[2]), adapter="streamed", kind=whole)
    assert_merges_to(command, logits(trained[0]), kind=whole)
    command(
        "quantize --model merged --data sums.jsonl --bits 8 --max_length 8 --samples 4 --eval_samples 0 --output small"
    )
    assert any("visual" in name for name in load_file("small/model.safetensors"))
    torch.testing.assert_close(logits(SavedModel("small").load()[0]), logits(trained[0]), rtol=0, atol=0.02)
