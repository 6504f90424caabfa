"""Bases, references and teachers are known by their content, and what a run was given travels with its result."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from peft import get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainboost_cli.main import main
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.models.engine import Answer
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.models.templates import read_default_kwargs
from trainboost_kit.models.towers import rejoin
from trainboost_kit.testing.models import VOCAB, lora_config, tiny_model, tiny_tokenizer
from trainboost_kit.testing.vision import picture_batch, save_with_processor, tiny_vision_model

LORA = "--use_peft --lora_target_modules q_proj down_proj --learning_rate 0.02 --lora_dropout 0"
SHORT = "--max_steps 1 --per_device_train_batch_size 2"
ONLINE = f"--data sums.jsonl {LORA} {SHORT} --max_completion_length 3"
CHANGED = "are not those that"
IDS = torch.arange(3, 12)[None]


def model_of(family="llama", **config):
    return tiny_model(family, **{"hidden_size": 32, "intermediate_size": 64, **config})


def save(folder="base", model=None, tokenizer=None, **options):
    shutil.rmtree(folder, ignore_errors=True)
    (model or model_of()).save_pretrained(folder, **options)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)


def nudged(model):
    """As a little more training leaves it: no logit would show it for certain."""
    model.model.layers[1].mlp.up_proj.weight.data *= 1.001
    return model


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_pairs(**more):
    write_rows("pairs.jsonl", [{"question": q, "chosen": "<x>yes", "rejected": "no", **more} for q in "abcd"])


def logits(model, **batch):
    with torch.no_grad():
        return model.eval()(**batch or {"input_ids": IDS}).logits


def saved_adapter(folder, base="base", **lora):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora_config(**lora))
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("flags", ["", "--load_in_4bit", "--memory_budget 1GiB"])
@pytest.mark.slow_where(flags="--load_in_4bit")
@pytest.mark.slow_where(flags="--memory_budget 1GiB")
def test_every_command_stops_on_a_changed_base_and_takes_one_that_was_saved_again(command, flags):
    save()
    job = f"train --model base --data sums.jsonl {LORA} {flags} --save_steps 1 --output run"
    command(f"{job} --max_steps 2")
    save(model=nudged(model_of()))
    for name in ("run", "run/checkpoint-1"):
        for line in (
            "generate --prompt a --model",
            "merge --output merged --model",
            "export --output a.gguf --model",
            "quantize --data sums.jsonl --output small --model",
            "train --data sums.jsonl --output next --model",
            "verify --data sums.jsonl --model",
            f"distillation --model base {ONLINE} --output next --teacher_model_name_or_path",
        ):
            assert "layers.1.mlp.up_proj.weight has other values" in command(f"{line} {name}", status=2)
    assert CHANGED in command(f"{job} --max_steps 3 --resume_from_checkpoint --overwrite", status=2)
    command("generate --model run --prompt a --max_new_tokens 1 --as_is")
    save("moved", model_of().bfloat16(), max_shard_size="20KB")
    command("generate --model run --prompt a --max_new_tokens 1 --base moved")
    command("merge --model run --output merged --base moved")
    save(max_shard_size="20KB")
    command(f"{job} --max_steps 3 --resume_from_checkpoint")


@pytest.mark.slow
@pytest.mark.usefixtures("without_llama_cpp")
def test_a_changed_gguf_file_is_noticed(command, exportable):
    command(f"export --model {exportable()} --output base.gguf --quant Q8_0")
    command(f"train --model base.gguf --data sums.jsonl {LORA} {SHORT} --output run")
    command("generate --model run --prompt a --max_new_tokens 1")
    dense = AutoModelForCausalLM.from_pretrained("llama-dense")
    dense.model.norm.weight.data *= 1.001
    dense.save_pretrained("llama-dense")
    Path("base.gguf").unlink()
    command("export --model llama-dense --output base.gguf --quant Q8_0")
    assert "output_norm.weight has other values" in command("generate --model run --prompt a", status=2)


@pytest.mark.slow
def test_an_adapter_with_no_fingerprint_is_checked_by_its_logits(command):
    save()
    command(f"train --model base --data sums.jsonl {LORA} {SHORT} --output run")
    record = Path("run/trainboost_trained.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"base": None}))
    command("generate --model run --prompt a --max_new_tokens 1 --memory_budget 1GiB")
    save(model=model_of(seed=1))
    assert "its logits differ" in command("generate --model run --prompt a", status=2)


@pytest.mark.slow
def test_a_resume_stops_on_a_changed_teacher_or_first_stage(command):
    save(), save("teacher", model_of(seed=1)), saved_adapter("first")
    job = "distillation --model first --data sums.jsonl --max_completion_length 3 --teacher_model_name_or_path teacher"
    command(f"{job} {SHORT} --save_steps 1 --output run")
    resume = f"{job} {SHORT} --max_steps 2 --output run --resume_from_checkpoint"
    save("teacher", nudged(model_of(seed=1)))
    assert "The weights of the teacher" in command(resume, status=2)
    save("teacher", model_of(seed=1)), torch.manual_seed(2), saved_adapter("first")
    assert "the adapter that the run began from" in command(resume, status=2)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a model into an offline cache of the hub, as a commit of org/base that a branch points to."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(branch, seed):
        repository, commit = tmp_path / "hub/models--org--base", str(seed) * 40
        save(repository / "snapshots" / commit, model_of(seed=seed))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    return run


@pytest.mark.parametrize("flags", ["", "--load_in_4bit", "--memory_budget 1GiB"])
@pytest.mark.slow_where(flags="--load_in_4bit")
@pytest.mark.slow_where(flags="--memory_budget 1GiB")
def test_later_commands_open_the_commit_and_the_config_that_were_trained(command, publish, flags):
    publish("main", 1), publish("v2", 2)
    options = '--model_init_kwargs {"token":"hf_secret","rms_norm_eps":0.5}'
    job = f"train --model org/base --model_revision v2 --data sums.jsonl {LORA} {SHORT} {flags} {options} --output run"
    command(f"{job} --save_steps 1")
    publish("v2", 3)
    command(f"{job} --max_steps 2 --resume_from_checkpoint")
    assert "from those recorded" in command("merge --model run --output merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert torch.equal(merged.lm_head.weight, model_of(seed=2).lm_head.weight)
    assert merged.config.rms_norm_eps == 0.5
    assert json.loads(Path("run/adapter_config.json").read_text())["revision"] == "2" * 40
    assert not [path for path in Path().glob("[rm]*/**/*.json") if b"hf_secret" in path.read_bytes()]
    if flags != "--load_in_4bit":
        command(f"train --model run --data sums.jsonl {SHORT} --output next {flags}")
        assert SavedModel("next").config.rms_norm_eps == 0.5


_FIRST_STAGES = {
    "token rows": {"trainable_token_indices": [5, 104, 124]},
    "embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
}


@pytest.mark.parametrize(
    ("first", "method"),
    [
        ("token rows", "dpo --precompute_ref_log_probs"),
        *(pytest.param(each, "dpo", marks=pytest.mark.slow) for each in _FIRST_STAGES),
        pytest.param("token rows", "kto", marks=pytest.mark.slow),
        pytest.param("embeddings", "grpo --beta 0.1", marks=pytest.mark.slow),
        pytest.param("token rows", "rloo", marks=pytest.mark.slow),
    ],
)
def test_the_reference_is_the_whole_first_stage(command, monkeypatch, first, method):
    save(model=model_of("qwen2" if first == "token rows" else "llama")), write_pairs()
    expected, models = logits(saved_adapter("first", **_FIRST_STAGES[first])), []
    stock = transformers.Trainer.train
    monkeypatch.setattr(
        transformers.Trainer,
        "train",
        lambda self, *args, **more: (models.append(self.model), stock(self, *args, **more))[1],
    )
    Path("r.py").write_text("def score(completion_ids, **_): return [float(each[0]) for each in completion_ids]")
    online = "--reward_funcs r.py:score --num_generations 2 --max_completion_length 3" * (method[0] in "gr")
    job = f"{SHORT} --max_steps 2 --logging_steps 1 --learning_rate 0.02 --output run"
    command(f"{method} --model first --data pairs.jsonl {job} {online}")
    if method.startswith("dpo"):
        loss = json.loads(Path("run/trainer_state.json").read_text())["log_history"][0]["loss"]
        assert loss == pytest.approx(math.log(2), abs=1e-5)
    assert not torch.allclose(logits(models[0]), expected, atol=1e-2)
    models[0].set_adapter("ref")
    torch.testing.assert_close(logits(models[0]), expected, rtol=1e-4, atol=1e-4)


def test_a_reference_that_would_move_or_break_the_budget_is_refused(command):
    save(), write_pairs(), saved_adapter("first", bias="all")
    assert "trains its base's biases" in command("dpo --model first --data pairs.jsonl", status=2)
    streamed = f"dpo --model base --data pairs.jsonl {LORA} --memory_budget 1GiB --precompute_ref_log_probs"
    assert "Drop that flag" in command(streamed, status=2)


@pytest.mark.parametrize(
    ("student", "teacher", "lora"),
    [
        (40, 0, None),
        pytest.param(0, 40, None, marks=pytest.mark.slow),
        pytest.param(0, 0, {"target_modules": ["lm_head"]}, marks=pytest.mark.slow),
        pytest.param(9, 40, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7]}}, marks=pytest.mark.slow),
    ],
    ids=["smaller", "larger", "adapted head", "token rows"],
)
def test_a_teacher_with_the_same_tokens_teaches_its_own_logits(command, monkeypatch, student, teacher, lora):
    save(model=model_of(vocab_size=VOCAB + student)), save("teacher", model_of(seed=1, vocab_size=VOCAB + teacher))
    own = saved_adapter("tuned", "teacher", **lora) if lora else AutoModelForCausalLM.from_pretrained("teacher")
    given, stock = [], trl.DistillationTrainer.__init__
    monkeypatch.setattr(
        trl.DistillationTrainer, "__init__", lambda *args, **more: given.append(more) or stock(*args, **more)
    )
    command(f"distillation --model base {ONLINE} --teacher_model_name_or_path {'tuned' if lora else 'teacher'}")
    model = given[0]["teacher_model"]
    hidden = model.model(input_ids=torch.cat([IDS, torch.tensor([[VOCAB + student - 1]])], 1)).last_hidden_state
    taught = torch.nn.functional.linear(hidden, model.lm_head.weight, model.lm_head.bias)
    assert taught.shape[-1] == VOCAB + student
    torch.testing.assert_close(taught[:, :-1, :VOCAB], logits(own)[..., :VOCAB], rtol=1e-4, atol=1e-4)


def test_a_teacher_with_other_tokens_is_refused(command):
    for name, token in (("base", "<yes>"), ("teacher", "<no>")):
        (tokenizer := tiny_tokenizer()).add_tokens([f"<reserved_{name}>", token])
        save(name, model_of(vocab_size=VOCAB + 2), tokenizer)
    printed = command(f"distillation --model base {ONLINE} --teacher_model_name_or_path teacher", status=2)
    assert f"Id {VOCAB + 1} is '<no>' to the teacher" in printed


@pytest.fixture
def prompts_seen(monkeypatch):
    seen, stock, begin = [], transformers.GenerationMixin.generate, Answer.__init__

    def generate(self, *args, **options):
        seen.append(tiny_tokenizer().decode(options["input_ids"][0]))
        return stock(self, *args, **options)

    def answer(self, index, prompt, *more):
        seen.extend([] if index else [tiny_tokenizer().decode(prompt)])
        begin(self, index, prompt, *more)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", generate)
    monkeypatch.setattr(Answer, "__init__", answer)
    return seen


@pytest.mark.parametrize(
    "job",
    [
        f"sft --data rows.jsonl {LORA}",
        pytest.param("dpo --data pairs.jsonl", marks=pytest.mark.slow),
        pytest.param(
            f'distillation {ONLINE} --teacher_model_name_or_path other --chat_template_kwargs {{"think":false}}',
            marks=pytest.mark.slow,
        ),
    ],
    ids=["column", "whole model", "flag"],
)
def test_the_templates_switches_travel(command, prompts_seen, job):
    tokenizer, off = tiny_tokenizer(), {"chat_template_kwargs": {"think": False}}
    tokenizer.chat_template = "{% if think is defined and not think %}!{% endif %}{{ note }}" + tokenizer.chat_template
    save(tokenizer=tokenizer), save("other", model_of(seed=1)), write_pairs(**off)
    rows = [{"question": q, "answer": "ok", "chat_template_kwargs": {"think": False, "note": q}} for q in "abcd"]
    write_rows("rows.jsonl", rows)
    command(f"{job} --model base {SHORT} --save_steps 1 --output run --sample_prompt a")
    assert prompts_seen[-1] == "!u:a<end>a:"
    names = ["run", "run/checkpoint-1"]
    if "dpo" not in job:
        command(f"train --model run --data sums.jsonl {SHORT} --output next")
        command("merge --model next --output merged")
        names.append("merged")
    for name in names:
        assert AutoTokenizer.from_pretrained(name).apply_chat_template([{"role": "user"}], tokenize=False) == "!u:<end>"
    for flags in ("--prompt a", '--prompt a --chat_template_kwargs {"think":true}', "--prompts rows.jsonl"):
        command(f"generate --model run --max_new_tokens 1 {flags}")
    assert prompts_seen[-3:] == ["!u:a<end>a:", "u:a<end>a:", "!au:a<end>a:"]


@pytest.mark.slow
def test_trl_still_knows_a_template_that_has_switches(command):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()
    save(tokenizer=tokenizer)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_rows("rows.jsonl", [{"messages": chat, "chat_template_kwargs": {"enable_thinking": False}}] * 2)
    command(f"train --model base --data rows.jsonl {LORA} {SHORT} --output run")
    write_rows("rows.jsonl", [{"messages": chat}] * 2)
    command(f"train --model run --data rows.jsonl {SHORT} --output next --assistant_only_loss")
    assert read_default_kwargs(AutoTokenizer.from_pretrained("next").chat_template) == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("flags", "is_tied"),
    [
        ("--load_in_4bit", False),
        pytest.param("--memory_budget 1GiB", True, marks=pytest.mark.slow),
        pytest.param("--load_in_4bit --add_tokens <x>", True, marks=pytest.mark.slow),
        pytest.param("--load_in_4bit --lora_modules_to_save lm_head", True, marks=pytest.mark.slow),
    ],
)
def test_a_tower_that_training_left_out_comes_back_unrounded(command, flags, is_tied):
    whole = tiny_vision_model("qwen3_5", tie_word_embeddings=is_tied)
    whole.config.tie_word_embeddings = is_tied
    whole.tie_weights()
    save(model=whole)
    Path("base/preprocessor_config.json").write_text("{}")
    command(f"train --model base --data sums.jsonl {LORA} {SHORT} {flags} --output run")
    assert "from those recorded" in command("merge --model run --output merged")
    merged, info = type(whole).from_pretrained("merged", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(merged.model.visual.state_dict(), whole.model.visual.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(logits(merged), logits(SavedModel("run").load()[0]), rtol=1e-3, atol=1e-3)
    assert Path("merged/preprocessor_config.json").exists()
    adapted, batch = (saved := SavedModel("run")).load(with_tower=True)[0], picture_batch("qwen3_5", [1])
    seeing = rejoin(saved.whole, adapted.get_base_model())
    torch.testing.assert_close(logits(seeing, **batch), logits(merged, **batch), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"{LORA} --load_in_4bit", f"{LORA} --memory_budget 1GiB"])
def test_a_result_takes_pictures_after_training_on_text(command, flags):
    save_with_processor("base"), Image.new("RGB", (16, 16)).save("a.png")
    command(f"train --model base --data sums.jsonl {SHORT} {flags} --output run")
    if flags:
        command("merge --model run --output merged")
    for name in ("run", "merged")[: 1 + bool(flags)]:
        command(f"generate --model {name} --prompts sums.jsonl --image a.png --max_new_tokens 1")


@pytest.mark.slow
def test_a_whole_result_keeps_a_processor_that_does_not_load_here(command):
    save(model=tiny_vision_model("qwen3_5"))
    Path("base/preprocessor_config.json").write_text(settings := '{"processor_class": "Qwen3VLProcessor"}')
    command(f"train --model base --data sums.jsonl {SHORT} --output run")
    assert Path("run/preprocessor_config.json").read_text() == settings


def on_two_ranks(line, section):
    Path("accel.yaml").write_text(f"plugins: {{training: {{distributed: {{{section}: }}}}}}")
    AcceleratorState._reset_state(reset_partial_state=True)

    def in_a_rank():
        torch.distributed.destroy_process_group = lambda group: None  # `on_ranks` still needs the group
        return main(f"{line} --accel accel.yaml".split())

    assert on_ranks(2, in_a_rank) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("section", ["ddp", "fsdp", "tensor_parallel"])
def test_a_whole_result_keeps_its_tower_on_several_ranks(command, section):
    save(model=tiny_vision_model("qwen3_5"))
    on_two_ranks(f"train --model base --data sums.jsonl {SHORT} --output run", section)
    assert load_file("run/model.safetensors").keys() == load_file("base/model.safetensors").keys()


def test_a_model_that_gives_nan_fails(command):
    (model := model_of()).model.norm.weight.data[0] = torch.nan
    save(model=model), saved_adapter("run")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=2)
    save("classifier", classifier), Path("text.txt").write_text("abc" * 40)
    for line in (
        "generate --model base --prompt a --temperature 1",
        "generate --model base --prompts sums.jsonl --memory_budget 1GiB",
        "generate --model classifier --prompt a",
        "merge --model run --output merged",
        "quantize --model base --data text.txt --max_length 8 --eval_samples 0 --output small",
    ):
        assert "gives NaN" in command(line, status=2)


@pytest.mark.slow
def test_a_reward_model_or_a_result_that_gives_nan_fails(command):
    save()
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
    scorer.score.weight.data[0, 0] = torch.nan
    save("scorer", scorer)
    job = f"grpo --model base {ONLINE} --num_generations 2 --reward_model_name_or_path scorer"
    assert "scorer gives NaN" in command(job, status=2)
    for at, flags in enumerate(("", f"{LORA} --lora_alpha 10000")):
        job = f"train --model base --data sums.jsonl {SHORT} {flags} --learning_rate 1e37 --output run{at}"
        assert "The trained model gives NaN" in command(job, status=2)


def save_encoder():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    save("bert", transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCAB, **sizes)))


def test_only_a_decoder_is_taken_for_a_language_model(command):
    save_encoder()
    config = transformers.T5Config(vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    save("t5", transformers.T5ForConditionalGeneration(config))
    for name, kind in (("bert", "an encoder model"), ("t5", "an encoder-decoder model")):
        for line in ("train --data sums.jsonl", "generate --prompt a"):
            assert kind in command(f"{line} --model {name}", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_missing_pooler_trains_with_the_head(command, ranks):
    save_encoder(), write_rows("texts.jsonl", [{"text": each * 3, "label": each} for each in "abab"])
    job = f"classify --model bert --data texts.jsonl {SHORT} --use_peft --lora_target_modules all-linear --output run"
    command(job) if ranks == 1 else on_two_ranks(job, "ddp")
    command("merge --model run --output merged")
    trained = load_file("run/adapter_model.safetensors")["base_model.model.bert.pooler.dense.weight"]
    assert torch.equal(load_file("merged/model.safetensors")["bert.pooler.dense.weight"], trained)
