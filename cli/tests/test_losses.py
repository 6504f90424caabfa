"""No row is cut or left out quietly, whatever the method, and rows and sources may differ."""

import json
import re
from pathlib import Path

import pytest
import transformers
import trl
from tokenizers import processors

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.loading import gather_inputs, read_config, read_data
from trainboost_cli.report.summary import summarize
from trainboost_cli.run.building import build_trainer
from trainboost_kit.data.fields import DATA_RULES
from trainboost_kit.testing.models import VOCAB, tiny_config, tiny_model, tiny_tokenizer

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
ASKED, PAIR = {"question": "Q", "answer": "A"}, {"question": "Q", "chosen": "G", "rejected": "B"}
LONG = "x" * 40


def write(rows, name="rows.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def make(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, flags="", rules=DATA_RULES, **settings):
        data = {"dataset_name": rows if isinstance(rows, str) else write(rows)} if rows else {}
        settings = {"model_name_or_path": str(model), "allocator": "system", **data, **settings}
        return make_job(read_values(settings, flags.split()), data_rules=rules)

    return run


@pytest.fixture
def summary(make):
    def run(*args, **kwargs):
        job = make(*args, **kwargs)
        return summarize(job, *read_data(job, read_config(job)))

    return run


def trained(job):
    """Each row as the trainer has it, and its trained part."""
    rows, decode = build_trainer(job)[0].train_dataset, tiny_tokenizer().decode
    return [(decode(row["input_ids"]), decode([each for each in row["labels"] if each >= 0])) for row in rows]


@pytest.mark.parametrize(
    ("method", "good", "bad", "message"),
    [
        ("sft", ASKED, {"question": "Q"}, "Something is missing from 2 of 20 .* line 19, where it has no 'answer'"),
        ("sft", ASKED, {**ASKED, "question": LONG}, "--max_length 20 cuts off the whole answer of 2 of 20 .* line 19"),
        ("sft", {"messages": [USER, ANSWER]}, {"messages": [USER, {**ANSWER, "thinking": "So"}]}, "reasoning fields"),
        ("dpo", PAIR, {**PAIR, "rejected": "G"}, "Nothing can be learned from 2 of 20"),
        ("dpo", PAIR, {**PAIR, "chosen": LONG + "G", "rejected": LONG}, "all that differs .* 2 of 20 .* line 19"),
        ("kto", PAIR, {**PAIR, "question": LONG}, "whole answer of 2 of 20 .* line 19"),
        ("reward", PAIR, {**PAIR, "question": LONG}, "--max_length 20 leaves out 2 of 20"),
    ],
    ids=["blank", "cut", "reasoning", "equal", "equal once cut", "kto", "reward"],
)
def test_past_5_percent_a_job_stops_unless_that_is_accepted(summary, method, good, bad, message):
    with pytest.raises(ConfigurationError, match=f"{message}.* --accept_data_loss"):
        summary([good] * 18 + [bad] * 2, "--max_length 20", method=method)
    assert summary("rows.jsonl", "--max_length 20", method=method, accept_data_loss=True).digest


def test_the_reasons_add_up_within_each_source(summary):
    blank, cut = {**ASKED, "answer": ""}, {**ASKED, "question": LONG}
    assert summary([ASKED] * 19 + [cut], "--max_length 20", eval_data="rows.jsonl").unlabelled == 1
    write([ASKED] * 200, "all/a.jsonl")
    write([ASKED] * 18 + [blank, cut], "all/b.jsonl")
    for data, more in (("all", {"eval_fraction": 0.5}), ("all/a.jsonl", {"eval_data": "all/b.jsonl"})):
        with pytest.raises(ConfigurationError, match=r"1 of 20 .*b.jsonl, line 19.* 1 of 20 .*b.jsonl, line 20"):
            summary(data, "--max_length 20", **more)
    assert summary("all", "--max_length 20", rules=1).unlabelled == 1
    write([ASKED], "all/train.jsonl")
    with pytest.raises(ConfigurationError, match=r"would not be read: a.jsonl, b.jsonl\..* --accept_data_loss"):
        summary("all")


def test_a_stream_is_counted_past_its_first_rows(make):
    job = make([{"text": "a"}] * 1010 + [{"text": "", "id": 1}] * 60, "--dataset_streaming --max_steps 1")
    rows = gather_inputs(job).splits.train
    with pytest.raises(ConfigurationError, match="60 of 1,070 rows"):
        list(rows)


@pytest.fixture
def short_sample(monkeypatch):
    for module in ("job.reading", "job.data", "report.summary"):
        monkeypatch.setattr(f"trainboost_cli.{module}.STREAM_SAMPLE", 4)


def asked(length):
    return [{"role": "user", "content": "x" * length}]


@pytest.mark.parametrize(
    ("method", "row", "flags"),
    [
        ("sft", lambda n: {**ASKED, "question": "x" * n}, ""),
        ("sft", lambda n: {"prompt": "x" * n, "completion": "C"}, "--packing"),
        ("sft", lambda n: {"input_ids": [5] * (n + 1), "completion_mask": [0] * n + [1]}, ""),
        ("dpo", lambda n: {**PAIR, "chosen": "x" * n + "G", "rejected": "x" * n + "B"}, ""),
        ("kto", lambda n: {**PAIR, "question": "x" * n}, ""),
        ("reward", lambda n: {"chosen": "x" * n + "G", "rejected": "x" * n + "B"}, ""),
    ],
    ids=["sft", "packed", "tokens", "dpo", "kto", "reward"],
)
def test_a_streams_later_rows_lose_the_answers_that_a_files_would(make, summary, short_sample, method, row, flags):
    rows, flags = [row(n) for n in (1, 1, 1, 1, *range(12, 23))], f"{flags} --max_length 20 --max_steps 1"
    with pytest.raises(ConfigurationError, match="The first is") as stored:
        summary(rows, flags, method=method)
    first = re.search(r"line \d+", str(stored.value))[0]
    stream = gather_inputs(make(rows, f"{flags} --dataset_streaming", method=method)).splits.train
    with pytest.raises(ConfigurationError, match=rf"--max_length 20 .* {first}\. .*--accept_data_loss"):
        list(stream)


def test_a_streamed_conversation_can_lose_its_answers(make, short_sample, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    for part in (tokenizer, tiny_config("llama")):
        part.save_pretrained(tmp_path / "marking")
    rows = [{"messages": [*asked(n), ANSWER]} for n in (1, 1, 1, 1, 1, 200)]

    def stream(flags, **more):
        job = make(rows, f"--max_length 100 --max_steps 1 --dataset_streaming {flags}", **more)
        return list(read_data(job, read_config(job))[1].train)

    own = {"model_name_or_path": str(tmp_path / "marking")}
    with pytest.raises(ConfigurationError, match="line 6"):
        stream("--assistant_only_loss", **own)
    assert len(stream("", **own)) == len(stream("--assistant_only_loss", rules=1, **own)) == 6


@pytest.mark.parametrize("flags", ["", "--dataset_streaming"], ids=["stored", "streamed"])
def test_a_prompt_that_passes_a_teachers_positions_is_left_out(make, short_sample, flags):
    for part in (tiny_tokenizer(), transformers.GPT2Config(vocab_size=VOCAB, n_positions=12)):
        part.save_pretrained("teacher")

    def prompts(*lengths):
        more = "--max_completion_length 4 --teacher_model_name_or_path teacher --max_steps 1"
        job = make([{"prompt": "x" * n} for n in lengths], f"{flags} {more}", method="distillation")
        return [len(row["prompt"]) for row in read_data(job, read_config(job))[1].train]

    assert prompts(*[8] * 20, 9) == [8] * 20
    with pytest.raises(ConfigurationError, match=r"12 positions .* 1 of 6 rows.* line 6.*--accept_data_loss"):
        prompts(*[8] * 5, 9)


@pytest.mark.parametrize(
    ("method", "flags", "is_lost"),
    [
        ("sft", "--num_train_epochs 1", True),
        ("sft", "--train_sampling_strategy sequential", True),
        ("sft", "--max_steps 2 --dataset_streaming", True),
        ("sft", "--max_steps 1 --dataset_streaming", False),
        ("sft", "--num_train_epochs 1 --packing --max_length 10", True),
        ("sft", "", False),
        ("grpo", "--num_train_epochs 1", True),
        ("grpo", "--shuffle_dataset false", True),
        ("grpo", "--max_steps 1", False),
        ("grpo", "", False),
    ],
)
def test_rows_that_fill_no_last_batch_are_lost_if_no_epoch_has_them(summary, method, flags, is_lost):
    own = "--dataloader_drop_last" if method == "sft" else "--num_generations 2 --gradient_accumulation_steps 2"
    rows, flags = [ASKED] * 12, f"{own} {flags}"
    if is_lost:
        with pytest.raises(ConfigurationError, match=r"4 of 12 \w+ would never be trained.*--accept_data_loss"):
            summary(rows, flags, method=method)
    found = summary(rows, flags, method=method, accept_data_loss=is_lost)
    assert "skipped in each epoch: 4 " in str(found)


@pytest.mark.parametrize("name", ["stats.json", "train_stats.json"])
def test_metadata_beside_the_rows_is_no_lost_data(summary, name):
    write([ASKED], "all/train.jsonl"), write([{"rows": 1, "source": {"name": LONG}}], f"all/{name}")
    assert f"picks a split: {name}" in str(summary("all"))
    for content in (ASKED, {"data": [ASKED]}):
        write([content], "all/more.json")
        with pytest.raises(ConfigurationError, match=r"would not be read: more\.json\."):
            summary("all")


OFF = {"chat_template_kwargs": {"think": False}}


@pytest.mark.parametrize("flags", ["", "--dataset_streaming --max_steps 1"], ids=["stored", "streamed"])
@pytest.mark.parametrize("others", [[], [{"messages": [USER, ANSWER]}, {"text": "T"}]], ids=["alone", "mixed"])
def test_the_templates_switches_outlive_tokenising(make, flags, others):
    assert gather_inputs(make([ASKED | OFF] * 2 + others, flags)).splits.template_kwargs == {"think": False}


@pytest.mark.parametrize("flags", ["", "--dataset_streaming --max_steps 1"], ids=["stored", "streamed"])
def test_an_online_method_takes_the_switches_that_all_rows_share(make, short_sample, flags):
    def switches(rows, more="", rules=2):
        job = make(rows, f"{flags} {more}", rules, method="grpo")
        list(read_data(job, read_config(job))[1].train)
        return job.args.chat_template_kwargs

    rows = [ASKED | OFF] * 5
    assert switches(rows, '--chat_template_kwargs {"a":1}') == {"think": False, "a": 1}
    assert switches(rows, rules=1) is None
    with pytest.raises(ConfigurationError, match=r"line 1 has think false .* the job has true"):
        switches(rows, '--chat_template_kwargs {"think":true}')
    with pytest.raises(ConfigurationError, match=r"line 6 has think false .* other rows don't"):
        switches([ASKED] * 5 + rows)


@pytest.fixture
def roomy(tmp_path):
    tiny_model(max_position_embeddings=1500).save_pretrained(tmp_path / "roomy")
    tiny_tokenizer().save_pretrained(tmp_path / "roomy")
    return {"model_name_or_path": str(tmp_path / "roomy")}


def test_rows_are_cut_only_at_the_models_context(make, summary, roomy):
    rows = [{"text": "x" * 1200}, {"text": "y" * 2000}]
    assert [len(text) for text, _ in trained(make(rows, **roomy))] == [1200 + len("<end>"), 1500]
    assert [len(text) for text, _ in trained(make(rows, rules=1, **roomy))] == [1024, 1024]
    assert summary(rows, max_length=None, **roomy).cut == 0
    for method in ("dpo", "kto", "reward"):
        assert summary([{**PAIR, "question": "x" * 1200}], method=method, **roomy).max_length == 1500


@pytest.mark.parametrize("others", [[], [ASKED]], ids=["alone", "mixed"])
def test_packing_splits_long_text(make, roomy, others):
    blocks = [labels for _, labels in trained(make([{"text": "x" * 2500}, *others], "--packing", **roomy))]
    assert sorted(each.count("x") for each in blocks) == [452, 1024, 1024]
    if not others:
        assert [text for text, _ in trained(make("rows.jsonl", "--packing", rules=1, **roomy))] == ["x" * 1024]


def test_a_plan_follows_the_rows(cli, roomy):
    plan = ["plan", "--model", roomy["model_name_or_path"], "--memory", "8GB"]
    assert "8 x 1,024 tokens" in cli(*plan)[1]
    printed = cli(*plan, "--data", write([{"text": "x" * 1200}]), "--use_peft", "--lora_r", 2)[1]
    assert "8 x 1,201 tokens" in printed
    assert "max_length" not in Path("plan.yaml").read_text()


@pytest.mark.parametrize("flags", ["", "--use_peft --lora_target_modules all-linear"])
def test_the_summary_gives_the_number_of_trained_weights(make, summary, flags):
    weights = build_trainer(make([ASKED], flags))[0].model.parameters()
    assert f"trained weights: {sum(each.numel() for each in weights if each.requires_grad):,}" in str(
        summary([ASKED], flags)
    )


UNLIKE = [
    ({"text": "T"}, ("T<end>", "T<end>")),
    (ASKED, ("u:Q<end>a:A<end>", "A<end>")),
    ({"prompt": "P", "completion": "C"}, ("PC<end>", "C<end>")),
    ({"messages": [USER, {**ANSWER, "loss": False}, ANSWER]}, ("u:Q<end>a:A<end>a:A<end>", "u:Q<end>a:a:A<end>")),
    ({"text": "U"}, ("U<end>", "U<end>")),
]


def test_each_row_trains_as_it_would_among_its_own_kind(make):
    rows, expected = map(list, zip(*UNLIKE, strict=True))
    assert trained(make(rows)) == expected


@pytest.mark.parametrize("flags", ["", "--streaming --max_steps 1"], ids=["stored", "streamed"])
def test_a_mixture_of_local_files_of_any_shape(make, flags):
    Path("b.csv").write_text("question,answer,text\nQ,007,t\n")
    entries = [
        {"path": write([{"text": "T"}])},
        {"path": "csv", "data_files": "*.csv", "columns": ["question", "answer"]},
    ]
    assert [labels for _, labels in trained(make(None, flags, datasets=entries))] == ["T<end>", "007<end>"]


def test_a_mixtures_fractions_and_test_split(make):
    entries = [
        {"path": write([{"text": name}] * 12, f"{name}.jsonl"), "fraction": n} for name, n in (("a", 3), ("b", 1))
    ]
    splits = gather_inputs(make(None, "--test_split_size 0.25 --eval_strategy epoch", datasets=entries)).splits
    assert sorted([*splits.train["text"], *splits.held_out["text"]]) == ["a"] * 12 + ["b"] * 4
    assert len(splits.held_out) == 4
    assert "gives its first 4 of 12 rows" in splits.notes[-1]


def test_a_mixture_is_judged_by_the_rows_that_it_takes(summary):
    many = write([{**ASKED, "question": LONG}] + [ASKED] * 99, "many.jsonl")
    entries = [{"path": each, "fraction": 1} for each in (write([ASKED] * 2), many)]
    with pytest.raises(ConfigurationError, match=r"1 of 2 rows. The first is many\.jsonl, line 1"):
        summary(None, "--max_length 20", datasets=entries)


def test_judged_rows_may_differ_in_their_keys(make):
    plain = {"prompt": "Q", "chosen": "G", "rejected": "B"}
    rows = gather_inputs(make([plain, {**plain, "system": "S", "margin": 2}], method="reward")).splits.train
    assert [(len(row["prompt"]), row["margin"]) for row in rows] == [(1, 0), (2, 2)]
    rows = gather_inputs(make([PAIR, {**ASKED, "label": "bad"}], method="kto")).splits.train
    assert [(row["completion"][0]["content"], row["label"]) for row in rows] == [
        ("G", True),
        ("B", False),
        ("A", False),
    ]


def test_rendered_text_gets_no_second_start_token(make, summary, model, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<unk> $A", special_tokens=[("<unk>", 2)]
    )
    for part in (tokenizer, tiny_config("llama")):
        part.save_pretrained(tmp_path / "starting")
    own = {"model_name_or_path": str(tmp_path / "starting")}
    rows = {
        "sft": {"text": "<unk>Q"},
        "dpo": {"prompt": "<unk>Q", "chosen": "G", "rejected": "B"},
        "reward": {"chosen": "<unk>QG", "rejected": "<unk>QB"},
        "grpo": {"prompt": "<unk>Q"},
    }
    for method, row in rows.items():
        assert summary([row], method=method, **own).example.count("<unk>") == 1
    assert summary([rows["sft"]], rules=1, **own).example.count("<unk>") == 2
    assert summary([rows["sft"]]).example.count("<unk>") == 1  # a tokenizer that adds none


@pytest.mark.parametrize("family", ["bert", pytest.param("roberta", marks=pytest.mark.slow)])
def test_an_encoder_reads_both_texts_within_its_positions(make, summary, family):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, max_position_embeddings=12, **sizes)
    tokenizer = tiny_tokenizer()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <end>", "$A <end> $B:1 <end>:1", [("<end>", 1)]
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("encoder")
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained("encoder")
    rows = [{"premise": "P" * n, "hypothesis": "H", "label": f"LABEL_{n % 2}"} for n in (1, 40)]
    trainer, _ = build_trainer(
        make(rows, "--max_length 99 --max_steps 1", method="classify", model_name_or_path="encoder")
    )
    short, long = trainer.train_dataset
    assert (tokenizer.decode(short["input_ids"]), short["token_type_ids"]) == ("P<end>H<end>", [0, 0, 1, 1])
    assert tokenizer.decode(long["input_ids"]) == "P" * (9 if family == "bert" else 7) + "<end>H<end>"
    assert trainer.train().global_step == 1
    found = summary(rows, method="classify", model_name_or_path="encoder")
    assert f"trained weights: {trainer.model.num_parameters():,}" in str(found)


def test_a_decoder_reads_both_texts_and_a_label_has_one_spelling(summary):
    rows = [{"text": "T", "text_pair": "P", "label": label} for label in ("0", "1", "1.0")]
    assert summary(rows[:2], method="classify").example.startswith("T\n\nP\n")
    assert summary(rows, method="classify", rules=1).example.startswith("T\nlabel")
    with pytest.raises(ConfigurationError, match=r"'1' and '1\.0' look like one class"):
        summary(rows, method="classify")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_r 16 --use_dora", "--lora_r, --use_dora would have no effect without --use_peft"),
        ("--bnb_4bit_quant_type fp4", "Add --load_in_4bit"),
        ("--packing_strategy bfd", "Add --packing"),
        ("--eval_steps 5", "Add --eval_strategy steps"),
        ("--eval_strategy epoch --eval_steps 5", "--eval_steps would have no effect"),
        ("--save_strategy epoch --save_steps 5", "Add --save_strategy steps"),
        ("--dataset_test_split dev", "--dataset_test_split would have no effect without"),
        ("--packing --truncation_mode keep_end", "no effect with --packing"),
        ("--lr_scheduler_type constant --warmup_steps 5", "constant_with_warmup"),
        ("--dataset_config sheet", "not for this file"),
        ("--completion_only_loss true", "use --assistant_only_loss"),
    ],
)
def test_a_flag_with_no_effect_is_refused_but_in_an_earlier_releases_run(make, flags, message):
    with pytest.raises(ConfigurationError, match=message):
        gather_inputs(make([{"messages": [USER, ANSWER]}], flags))
    gather_inputs(make("rows.jsonl", flags, rules=1, eval_data="rows.jsonl" if "epoch" in flags else None))


def test_a_switch_that_is_turned_off_takes_its_flags_with_it(make):
    assert make([ASKED], "--lora_r 4 --use_peft false").peft_config() is None
    make([ASKED], "--save_steps 4 --save_strategy no")


@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_a_config_file_may_keep_an_idle_interval_but_a_flag_may_not(make, strategy):
    assert make([ASKED], save_strategy=strategy, save_steps=5).args.save_strategy == strategy
    with pytest.raises(ConfigurationError, match="Add --save_strategy steps"):
        make([ASKED], "--save_steps 5", save_strategy=strategy)


def test_a_test_split_needs_held_out_data_with_splits(make):
    write([ASKED], "all/dev.jsonl")
    make([ASKED], "--dataset_test_split validation", eval_data="all")
    with pytest.raises(ConfigurationError, match="or a file as --eval_data"):
        make([ASKED], "--dataset_test_split validation", eval_data="all/dev.jsonl")


def test_a_second_column_is_refused(cli):
    status, _, error = cli("train", "--completion_column", "a", "--completion_column", "b")
    assert (status, "a would not be read. Keep one." in error) == (2, True)
