import json
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainboost import TrainboostError
from trainboost_kit.testing.models import FAMILIES, OTHER_DECODERS, tiny_tokenizer
from trainboost_peft.commands import quantize
from trainboost_peft.patches.layer import quantized_layers
from trainboost_peft.quantizing import calibration
from trainboost_peft.quantizing.grid import Grid, round_to_nearest
from trainboost_peft.quantizing.solver import solve
from trainboost_peft.quantizing.text import read_windows

TEXT = "".join(random.Random(0).choices("abcdefgh \n", k=3000))


def dense(levels):
    return (levels.levels - levels.zeros[levels.groups]) * levels.scales[levels.groups]


def problem(inputs=75, tokens=400):
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs) @ (torch.eye(inputs) + torch.randn(inputs, inputs) / 6) * torch.rand(inputs)
    return torch.randn(inputs, 12), x


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)

    def command(model, *flags):
        defaults = ["--output", tmp_path / "out", "--max_length", 32, "--samples", 40]
        defaults += [] if "--data" in flags else ["--data", tmp_path / "text.txt"]
        assert quantize.run([str(flag) for flag in ("--model", model, *defaults, *flags)]) == 0
        return capsys.readouterr().out

    return command


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("grid", [Grid(4, 40, False), Grid(3, -1, True), Grid(2, 16, False)], ids=str)
def test_each_level_is_the_nearest_to_the_least_squares_weight(grid, act_order):
    """The definition, in float64: with the earlier inputs rounded, solve for the rest, and round one more."""
    weight, x = problem()
    found, gram = solve(weight, x.t() @ x, grid, 0.01, act_order), (x.t() @ x).double()
    order = gram.diagonal().argsort(descending=True) if act_order else torch.arange(75)
    gram = (gram + 0.01 * gram.diagonal().mean() * torch.eye(75))[order][:, order]
    errors, groups = (weight - dense(found)).double()[order], found.groups[order]
    assert torch.equal(groups, torch.arange(75) // grid.size_for(75))
    for k, group in enumerate(groups):
        best = weight[order[k]] + torch.linalg.solve(gram[k:, k:], gram[k:, :k] @ errors[:k])[0]
        level = (best / found.scales[group] + found.zeros[group]).clamp(0, grid.top)
        assert (level - found.levels[order[k]]).abs().max() <= 0.501
    assert (x @ (weight - dense(found))).norm() < 0.85 * (x @ (weight - dense(round_to_nearest(weight, grid)))).norm()


@pytest.mark.parametrize("tokens", [0, 3])
def test_too_few_tokens_dead_inputs_and_zero_weights_stay_finite(tokens):
    weight, x = problem(tokens=tokens)
    x[:, 5], weight[:, 2] = 0, 0
    result = dense(solve(weight, x.t() @ x, Grid(8, 32, False), 0.0, True))
    assert (result - weight).norm() < 0.05 * weight.norm()
    assert not result[:, 2].any()


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_DECODERS])
def test_each_block_is_calibrated_on_its_true_inputs(saved, load, run, tmp_path, monkeypatch, family):
    """The last block's first layers must see what the finished model gives them, masks and positions included."""
    grams, solve_group = {}, calibration._quantize_group

    def watch(block, names, gram, settings):
        if names[0].endswith(("q_proj", "qkv_proj", "c_attn", "query_key_value")):
            grams[block] = names[0], gram
        solve_group(block, names, gram, settings)

    monkeypatch.setattr(calibration, "_quantize_group", watch)
    run(saved(family), "--eval_samples", 0, "--group_size", 16)
    model, (name, gram), seen = load("auto_gptq", tmp_path / "out"), list(grams.values())[-1], []
    layer = next(layer for key, layer in quantized_layers(model).items() if key.endswith(f".1.{name}"))
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1)))
    model(torch.tensor(read_windows(tmp_path / "text.txt", AutoTokenizer.from_pretrained(tmp_path / "out"), 32, 40)))
    assert (gram - seen[0].t() @ seen[0]).norm() < 1e-4 * gram.norm()


@pytest.mark.parametrize(("flags", "layout"), [(["--bits", 3], "gptq_v2"), (["--sym", "--no-act_order"], "gptq")])
def test_the_checkpoint_has_the_perplexity_that_was_reported(saved, load, run, tmp_path, flags, layout):
    folder = saved(dtype=torch.bfloat16)
    reported = re.search(r"Perplexity: (\S+) before, (\S+) after", run(folder, *flags)).groups()
    held_out = torch.tensor(read_windows(tmp_path / "text.txt", tiny_tokenizer(), 32, 56)[40:])
    models = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), load("auto_gptq", tmp_path / "out")
    for model, figure in zip(models, reported, strict=True):
        assert model(held_out, labels=held_out).loss.exp().item() == pytest.approx(float(figure), rel=1e-4)
    assert reported[0] != reported[1]
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["quantization_config"] == json.loads((tmp_path / "out/quantize_config.json").read_text())
    assert (config["quantization_config"]["checkpoint_format"], config["dtype"]) == (layout, "bfloat16")


def test_it_is_nearer_the_dense_model_than_rounding(saved, load, run, tmp_path):
    folder, tokens = saved(), torch.tensor(tiny_tokenizer()(TEXT[-400:]).input_ids).view(-1, 40)
    run(folder, "--group_size", 16)
    with pytest.warns(match="Rounding"):
        rounded = load("auto_gptq", folder, from_quantized=False, group_size=16)
    models = AutoModelForCausalLM.from_pretrained(folder), load("auto_gptq", tmp_path / "out"), rounded
    truth, ours, nearest = (model(tokens).logits for model in models)
    assert (ours - truth).norm() < 0.7 * (nearest - truth).norm()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "ab\r\ncd\r\n".encode("utf-16"), "ab\ncd\n"),
        ("a.TXT", "ab\ncd\n".encode("utf-8-sig"), "ab\ncd\n"),
        ("a.jsonl", b'{"text": "ab"}\n\n{"text": "cd"}', "ab<end>cd<end>"),
        ("a.jsonl", b'{"prompt": "ab", "completion": "cde"}', "abcde<end>"),
        ("a.csv", b"Quiz\r\nQuestion;Answer\r\na;b", "u:a<end>a:"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "abc"}]}', "u:abc<end>"),
    ],
)
def test_text_files(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert read_windows(tmp_path / name, tiny_tokenizer(), 6, 9) == [tiny_tokenizer()(expected).input_ids]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"too short", [], "fewer than 64 tokens"),
        ("a.txt", b"caf\xc3\xa9\ncaf\xe9", [], "line 2 is not utf-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', [], "line 2, column 10 is not valid JSON"),
        ("a.jsonl", b'{"words": "a"}', [], "line 1 has the columns 'words'"),
        ("a.docx", b"PK", [], "Can't tell the format"),
        ("a.txt", TEXT.encode(), ["--group_size", 0], "--group_size"),
        ("a.txt", TEXT.encode(), ["--damping", "nan"], "--damping"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_leaves_nothing_behind(saved, run, tmp_path, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainboostError, match=message):
        run(saved(), "--data", tmp_path / name, *flags)
    assert {path.name for path in tmp_path.iterdir()} == {name, "dense", "text.txt"}


def test_nothing_is_overwritten_or_quantised_twice(saved, checkpoint, run):
    with pytest.raises(TrainboostError, match="in use already"):
        run(folder := saved(), "--output", folder)
    with pytest.raises(TrainboostError, match="quantised already"):
        run(checkpoint().write(settings_in="quantize_config.json"))
