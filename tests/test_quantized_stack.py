"""Quantised weights under the other plugins, and under the command."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from trainboost_cli.main import main
from trainboost_kit.testing.models import lora_config, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, dense_twin, train_two_steps

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(folder / "dense")
    rows = [{"prompt": f"What is {n} + {n}?", "completion": f" {2 * n}"} for n in range(0, 900, 37)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", folder / "dense", "--data", folder / "sums.jsonl", "--output", folder / "gptq"]
    assert main(["quantize", *map(str, flags), "--max_length", "16", "--group_size", "16"]) == 0
    return folder


@pytest.fixture
def cli(capsys, files, monkeypatch):
    monkeypatch.chdir(files)

    def run(*argv):
        capsys.readouterr()
        job = [] if argv[0] in ("merge", "generate") else ["--data", "sums.jsonl", "--allocator", "system"]
        status = main([str(arg) for arg in (*argv, *job)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("config", "model"), [("gptq.yaml", "gptq"), ("nf4.yaml", "dense")])
def test_fused_lora_and_unpadding_stack_on_top(files, config, model, checkpointing):
    folder, config, examples = files / model, CONFIGS / config, random_examples(prefix=9)
    stock = train_two_steps(dense_twin(folder, config), examples, None, lora_config())
    ours = train_two_steps(folder, examples, config, lora_config(), activation_checkpointing=checkpointing)
    assert_parity(ours.updates, stock.updates)
    records = [record for plugin in ours.report.values() for record in plugin.patches.values()]
    assert {"quantized_linear", "lora", "lm_head", "shared_prefixes"} <= {record.name for record in records}
    assert all(record.active and not record.fallbacks for record in records)


@pytest.mark.parametrize(
    ("base", "plugin"),
    [
        (["--model", "gptq"], "GptqPlugin"),
        (["--model", "gptq", "--accel", CONFIGS / "fused-ops.yaml"], "GptqPlugin"),
        (["--model", "dense", "--load_in_4bit", "--bnb_4bit_quant_type", "fp4"], "BitsAndBytesPlugin"),
        (["--model", "dense", "--load_in_4bit", "--accel", CONFIGS / "padding-free.yaml"], "BitsAndBytesPlugin"),
        (["--model", "dense", "--accel", CONFIGS / "nf4.yaml"], "BitsAndBytesPlugin"),
    ],
)
@pytest.mark.one_each("plugin")
@pytest.mark.slow_where(plugin="GptqPlugin")
def test_verify_train_generate_and_merge(cli, tmp_path, base, plugin):
    status, out, err = cli("verify", *base, "--use_peft")
    assert (status, plugin in out) == (0, True), out + err
    run, merged = tmp_path / "run", tmp_path / "merged"
    flags = ["--use_peft", "--max_steps", 3, "--learning_rate", 0.01, "--save_steps", 2, "--output", run]
    assert "quantized_linear: 14 modules, ran" in cli("train", *base, *flags)[1]
    assert (run / "checkpoint-2/trainboost_base.json").exists()
    adapter = (run / "adapter_model.safetensors").read_bytes()
    assert cli("train", *base, *flags, "--resume_from_checkpoint", run / "checkpoint-2", "--overwrite")[0] == 0
    assert (run / "adapter_model.safetensors").read_bytes() == adapter

    assert "dequantised" in cli("merge", "--model", run, "--output", merged)[1]
    assert not getattr(AutoModelForCausalLM.from_pretrained(merged), "is_quantized", False)
    answers = [
        cli("generate", "--model", each, "--prompt", "1 + 1", "--max_new_tokens", 20)[:2] for each in (run, merged)
    ]
    assert answers[0] == answers[1]
    assert answers[0][0] == 0


def test_a_dense_run_drops_an_earlier_runs_record_of_its_base(cli, tmp_path):
    for flags in (["--load_in_4bit"], []):
        assert (
            cli(
                "train", "--model", "dense", "--use_peft", "--max_steps", 1, "--output", tmp_path, "--overwrite", *flags
            )[0]
            == 0
        )
        assert (tmp_path / "trainboost_base.json").exists() == bool(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gptq"], "--use_peft"),
        (["--model", "dense", "--load_in_4bit"], "--use_peft"),
        (["--model", "gptq", "--use_peft", "--load_in_4bit"], "--load_in_4bit"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    status, _, err = cli("train", *flags, "--output", tmp_path)
    assert (status, message in err) == (2, True), err
