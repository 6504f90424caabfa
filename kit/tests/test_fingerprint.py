"""A model is known by its content, and a run's switches by its template."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from trainboost_kit.models import templates
from trainboost_kit.models.fingerprint import Fingerprint
from trainboost_kit.models.weights_files import WeightsFile
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer


@pytest.fixture
def fingerprint(tmp_path):
    def of(model, edit=None, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        model.save_pretrained(folder, **options)
        if edit:
            save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        return Fingerprint.model_validate_json(Fingerprint.of_model(str(folder)).model_dump_json())

    return of


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_saving_again_changes_nothing(fingerprint, family):
    def with_draft_layer(tensors):
        return tensors | {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(4, 4)}

    first = fingerprint(tiny_model(family), with_draft_layer)
    exact = [
        fingerprint(tiny_model(family), max_shard_size="20KB"),
        fingerprint(tiny_model(family), lambda each: {k.removeprefix("model."): v for k, v in each.items()}),
        fingerprint(tiny_model(family), save_original_format=False),
    ]
    rounded = [fingerprint(tiny_model(family).half()), fingerprint(tiny_model(family).bfloat16().float())]
    for other in (*exact, *rounded):
        assert (first.difference(other), other.difference(first)) == (None, None)
    assert all(first.is_rounded(each) for each in rounded)
    assert not first.is_rounded(exact[0])


def test_a_small_change_to_any_tensor_or_to_a_setting_shows(fingerprint):
    first = fingerprint(model := tiny_model(num_hidden_layers=1))
    for name, weight in model.named_parameters():
        kept, weight.data = weight.data, weight.data * (1 + 1e-6)
        assert first.difference(fingerprint(model)) == f"{name} has other values"
        weight.data = kept
    model.config.rope_parameters["rope_theta"] = 7.0
    assert first.difference(fingerprint(model)) == "rope_theta was 10000.0, and now it is 7.0"


def test_one_retrained_token_row_shows(fingerprint):
    first = fingerprint(model := tiny_model(num_hidden_layers=1, vocab_size=30_000))
    model.get_input_embeddings().weight.data[23_456] *= 2
    assert "embed_tokens.weight has other values" in first.difference(fingerprint(model))


def test_tensors_of_other_names_are_another_model(fingerprint):
    packed = fingerprint(tiny_model("qwen3"), lambda each: {k.replace("proj.w", "proj.qw"): v for k, v in each.items()})
    assert "is missing" in fingerprint(tiny_model("qwen3")).difference(packed)


def test_little_of_a_large_tensor_is_read(fingerprint, monkeypatch):
    sizes, stock = [], WeightsFile.read_into
    monkeypatch.setattr(WeightsFile, "read_into", lambda *args: (sizes.append(len(args[2])), stock(*args)))
    model = tiny_model(intermediate_size=100_000, num_hidden_layers=1, mlp_bias=False)
    fingerprint(model)
    assert 0 < sum(sizes) < model.get_memory_footprint() / 50


def test_switches_are_defaults_that_change_nothing_else(tmp_path):
    tokenizer, switches = tiny_tokenizer(), {"think": False, "name": "it's\n%} é\\", "more": {"a": [None, 1.5]}}
    tokenizer.chat_template = own = "\n {% macro show() %}{{ think }}{% endmacro %}{{ show() }}{{ name }}{{ more }}"
    tokenizer.save_pretrained(tmp_path)
    templates.save_default_kwargs(tmp_path, {"think": True, "unknown": "private"})
    templates.save_default_kwargs(tmp_path, switches)
    saved = Path(tmp_path, "chat_template.jinja").read_text(encoding="utf-8")

    def render(template, **given):
        chat = [{"role": "user", "content": "a"}]
        return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **given)

    assert (templates.read_default_kwargs(saved), templates.without_default_kwargs(saved)) == (switches, own)
    assert render(saved) == render(own, **switches) == render(templates.with_fixed_kwargs(saved), think=True)
    assert render(saved, think=True) == render(own, **switches | {"think": True})
