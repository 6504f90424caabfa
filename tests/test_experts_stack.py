"""A mixture of experts under every plugin at once, and under the command."""

import json
from pathlib import Path

import pytest
import yaml

from trainboost_cli.main import main
from trainboost_kit.testing.models import ADAPTATIONS, MIXTURES, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, dense_twin, train_two_steps

STACK = Path(__file__).parent.parent / "configs/moe.yaml"


@pytest.mark.parametrize("adaptation", ADAPTATIONS)
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.one_each("adaptation")
def test_fused_ops_and_unpadding_stack_on_top(family, adaptation):
    """The balancing loss ignores padding, counts each row's prefix, and isn't doubled by recomputation."""
    examples, adapt = random_examples(prefix=9), ADAPTATIONS[adaptation]
    stock = train_two_steps(tiny_model(family), examples, None, adapt())
    ours = train_two_steps(tiny_model(family), examples, STACK, adapt(), activation_checkpointing=adaptation != "full")
    assert_parity(ours.updates, stock.updates)
    assert ours.logs[0].get("aux_loss", 0) == pytest.approx(stock.logs[0].get("aux_loss", 0), rel=1e-5)
    active = {record.name for plugin in ours.report.values() for record in plugin.patches.values() if record.active}
    assert {"experts", "lm_head", "rms_norm", "shared_prefixes"} <= active


@pytest.mark.filterwarnings("ignore:Rounding")
@pytest.mark.parametrize("section", [{"bitsandbytes": {}}, {"auto_gptq": {"from_quantized": False}}], ids=str)
@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "gpt_oss"])
@pytest.mark.one_each("section")
def test_the_moe_plugin_runs_packed_experts(tmp_path, family, section):
    tiny_model(family).save_pretrained(tmp_path)
    config, adapt = yaml.safe_load(STACK.read_text()), ADAPTATIONS["expert LoRA"]
    config["plugins"]["peft"] = {"quantization": section}
    stock = train_two_steps(dense_twin(tmp_path, config), random_examples(), None, adapt())
    ours = train_two_steps(tmp_path, random_examples(), config, adapt(), activation_checkpointing=True)
    assert_parity(ours.updates, stock.updates)
    active = {record.name for plugin in ours.report.values() for record in plugin.patches.values() if record.active}
    assert {"experts", "expert_lora", "quantized_experts"} <= active


@pytest.mark.parametrize("flags", [[], ["--load_in_4bit"]], ids=str)
@pytest.mark.slow
def test_verify_train_generate_and_merge(tmp_path, monkeypatch, capsys, flags):
    def cli(*argv):
        assert main(list(argv)) == 0, capsys.readouterr()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    for part in (tiny_model("qwen3_moe"), tiny_tokenizer()):
        part.save_pretrained("base")
    rows = [{"prompt": f"What is {n} + {n}?", "completion": f" {2 * n}"} for n in range(0, 900, 37)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = ["--model", "base", "--data", "sums.jsonl", "--allocator", "system", "--use_peft", "--lora_dropout", "0"]
    job += ["--lora_target_modules", "q_proj", "--lora_target_parameters", "gate_up_proj", "down_proj", *flags]
    assert "OK:" in cli("verify", *job)
    assert "expert_lora: 4 modules, ran" in cli(
        "train", *job, "--max_steps", "3", "--learning_rate", "0.01", "--output", "run"
    )
    assert Path("run/expert_load.jsonl").exists()
    cli("merge", "--model", "run", "--output", "merged")
    answers = {
        cli("generate", "--model", each, "--prompt", "1 + 1", "--max_new_tokens", "20") for each in ("run", "merged")
    }
    assert len(answers) == 1
