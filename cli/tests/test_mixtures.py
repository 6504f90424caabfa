"""Several sources, their weights and their held-out rows; and folders of raw text."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import yaml

from trainboost import ConfigurationError
from trainboost_cli.evaluation.overlap import recorded_keys
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.flags import add_run_flags, job_parser, read_flags
from trainboost_cli.job.loading import read_config, read_data
from trainboost_cli.report.summary import summarize
from trainboost_cli.run.building import build_trainer
from trainboost_kit.data.row_keys import key_of
from trainboost_kit.testing.models import tiny_tokenizer

decode = tiny_tokenizer().decode
CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content))


def texts(letter, count):
    write(f"{letter}.jsonl", [{"text": f"{letter}{number:02}"} for number in range(count)])


@pytest.fixture
def make(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, **overrides):
        add_run_flags(parser := job_parser("train", ""))
        argv = ["--model", str(model), "--allocator", "system", "--accel", "none", *flags.split()]
        return make_job(read_values(*read_flags(parser, argv)), **overrides)

    return run


@pytest.fixture
def load(make):
    def run(flags, **overrides):
        job = make(flags, **overrides)
        return read_data(job, read_config(job))[1]

    return run


@pytest.fixture
def summary(make):
    def run(flags):
        job = make(flags)
        return str(summarize(job, *read_data(job, read_config(job))))

    return run


def labelled(rows):
    """What the trainer predicts in each row."""
    return [decode([each for each in row["labels"][1:] if each >= 0]) for row in rows]


def windows(rows):
    return [decode(ids) for ids in rows["input_ids"]]


def test_each_source_trains_as_it_would_alone(make):
    write("a.csv", "Question;Answer\nBond?;007\n"), write("b.jsonl", [CHAT]), write("notes/c.md", "# one\n\ntwo\n")
    trainer, _ = build_trainer(make("--data a.csv b.jsonl notes --max_length 12 --truncation_mode keep_end"))
    assert labelled(trainer.train_dataset) == ["007<end>", ":Q<end>a:A<end>", " one\n\ntwo\n<end>"]


def test_only_answers_are_trained_beside_all_of_a_document(make):
    write("a.jsonl", [CHAT]), write("b.md", "words")
    turn = "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    write("t.jinja", "{% for m in messages %}" + turn + "{% endif %}{% endfor %}")
    flags = "--assistant_only_loss --chat_template_path t.jinja --data b.md"
    assert labelled(build_trainer(make(f"{flags} a.jsonl"))[0].train_dataset) == ["ords<end>", "A<end>"]
    with pytest.raises(ConfigurationError, match="is for conversations"):
        build_trainer(make(flags))


def test_weights_repeat_rows_only_after_the_split(load):
    texts("a", 10), texts("b", 20)
    splits = load("--data a.jsonl b.jsonl --data_weights 3 1 --eval_fraction 0.2")
    counts, held_out = (
        Counter(splits.train["text"]),
        {name: [*rows["text"]] for name, rows in splits.held_out_parts.items()},
    )
    assert Counter(text[0] for text in counts.elements()) == {"a": 48, "b": 16}
    assert {(text[0], count) for text, count in counts.items()} == {("a", 6), ("b", 1)}
    assert {name: [text[0] for text in rows] for name, rows in held_out.items()} == {
        "a.jsonl": ["a"] * 2,
        "b.jsonl": ["b"] * 4,
    }
    assert [*splits.held_out["text"]] == held_out["a.jsonl"] + held_out["b.jsonl"]
    assert len(counts.keys() | set(splits.held_out["text"])) == len(counts) + 6 == 30


def test_the_summary_gives_each_sources_share(summary):
    texts("a", 5), write("b.jsonl", [{"prompt": "pppppp", "completion": "c"}] * 7)
    found = summary("--data a.jsonl b.jsonl --data_weights 1 1 --eval_fraction 0.2")
    assert (
        "a.jsonl: 6 rows (50.0%), 24 tokens (33.3%), 18 trained (60.0%), from 4 rows that come 1.50 times, and 1 held"
        in found
    )
    assert "b.jsonl: 6 rows (50.0%), 48 tokens (66.7%), 12 trained (40.0%), and 1 held out" in found


def test_a_repeated_row_is_lost_once(summary):
    write("a.jsonl", [{"prompt": "p" * size, "completion": "c"} for size in [30] + [1] * 24]), texts("b", 100)
    assert "no token to train on: 4 rows" in summary("--data a.jsonl b.jsonl --data_weights 1 1 --max_length 9")


def test_a_config_file_takes_lists_and_weighs_trls_entries(load):
    texts("a", 2), texts("b", 4), texts("c", 1), texts("d", 3)
    for data in ({"data": ["a.jsonl", "b.jsonl"]}, {"datasets": [{"path": "a.jsonl"}, {"path": "b.jsonl"}]}):
        write("job.yaml", yaml.dump(data | {"data_weights": [1, 1], "eval_data": ["c.jsonl", "d.jsonl"]}))
        splits = load("--config job.yaml")
        assert sorted(splits.train["text"]) == ["a00", "a00", "a01", "a01", "b00", "b01", "b02", "b03"]
        assert {name: len(rows) for name, rows in splits.held_out_parts.items()} == {"c.jsonl": 1, "d.jsonl": 3}


def test_streams_take_turns_and_lose_no_row(load):
    texts("a", 2), texts("b", 4)
    flags = "--data a.jsonl b.jsonl --dataset_streaming --max_steps 1"
    assert [row["text"] for row in load(flags).train] == ["a00", "b00", "a01", "b01", "b02", "b03"]
    found = [row["text"] for row in load(f"{flags} --data_weights 9 1").train]
    assert len(set(found)) == 6
    assert sum(text[0] == "a" for text in found) > 8


def test_named_columns_are_for_the_sources_that_have_them(load):
    write("a.csv", "ask,reply\nBond?,007\n"), write("b.jsonl", [CHAT])
    flags = "--data a.csv b.jsonl --prompt_column ask --completion_column"
    assert labelled(load(f"{flags} reply").train) == ["007<end>", ":Q<end>a:A<end>"]
    with pytest.raises(ConfigurationError, match=r"a\.csv, line 1 .* no 'replies'"):
        load(f"{flags} replies")


def test_held_out_questions_are_not_scored_beside_other_shapes(make):
    write("a.md", "words"), write("b.csv", "question,answer\nBond?,007\n")
    assert labelled(build_trainer(make("--data a.md --eval_data b.csv"))[0].eval_dataset) == ["007<end>"]


def test_the_split_seed_alone_picks_the_held_out_rows(load):
    texts("a", 20)
    one, other, third = (
        [*load(f"--data a.jsonl --eval_fraction 0.3 {flags}").held_out["text"]]
        for flags in ("--seed 1", "--seed 2 --split_seed 1", "--seed 2")
    )
    assert one == other != third


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.jsonl b.jsonl --data_weights 1", "has 1 for 2"),
        ("a.jsonl --data_weights 2", "each of several sources"),
        ("a.jsonl b.jsonl --data_weights 1 0", "above 0"),
        ("a.jsonl b.jsonl --data_weights 1 nan", "above 0"),
        ("a.jsonl b.jsonl --data_weights 1 1e9", "Bring the weights closer"),
        ("a.jsonl ./a.jsonl", "names a source twice"),
        ("a.jsonl absent.csv", "absent.csv doesn't exist"),
        ("a.jsonl bad/c.jsonl", r"c\.jsonl, line 2"),
        ("more more/d.txt --eval_fraction 0.3", "is in both more and more/d.txt"),
        ("a.jsonl --documents", "no source is raw text"),
        ("more --packing --packing_strategy wrapped", "windows apart"),
        ("more --max_length 1", "Raise --max_length"),
    ],
)
def test_mistakes_are_named(load, flags, message):
    (
        texts("a", 3),
        texts("b", 3),
        write("bad/c.jsonl", '{"text": "a"}\n{"text": oops}\n'),
        write("more/d.txt", "a\nb\nc"),
    )
    with pytest.raises(ConfigurationError, match=message):
        load(f"--data {flags}")


@pytest.mark.parametrize("flags", ["", "--packing"])
def test_every_token_of_a_document_is_trained_once(make, flags):
    documents = {
        "raw/a.txt": "one\n\ntwo three four\n",
        "raw/deep/b.py": "def f():\n    return 1\n",
        "raw/README.md": "hi",
    }
    for name, text in documents.items():
        write(name, text)
    trainer, _ = build_trainer(make(f"--data raw --max_length 8 {flags}"))
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    found = "".join(labelled({"labels": each["labels"][0].tolist()} for each in batches))
    expected = "".join(f"{documents[name][1:]}<end>" for name in sorted(documents))
    assert sorted(found) == sorted(expected) if flags else found == expected


def test_what_a_folder_of_documents_skips(load):
    write("raw/a.md", "a" * 500), write("private.txt", "secret"), write("elsewhere/far.md", "far")
    for name in (
        ".hidden.md",
        ".cache/b.md",
        "node_modules/c.js",
        "run/checkpoint-1/README.md",
        "run/d.md",
        "keys.yaml",
    ):
        write(f"raw/{name}", "x")
    write("raw/empty.py", ""), write("raw/package.json", '{"name": "x"}')
    for link, target in (("again.md", "raw/a.md"), ("out.txt", "private.txt"), ("linked", "elsewhere")):
        Path("raw", link).symlink_to(Path(target).resolve())
    splits = load("--data raw")
    assert "".join(windows(splits.train)).strip("a") == "<end>"
    assert splits.notes[0].endswith(": out.txt, package.json, keys.yaml, linked, node_modules, run.")


def test_tables_win_over_notes_unless_the_flag_says(load):
    (
        write("set/rows.jsonl", [{"text": "row"}]),
        write("set/README.md", "card " * 50),
        write("set/make.py", "x = 1\n" * 9),
    )
    assert [*load("--data set").train] == [{"text": "row"}]
    write("set/more.py", "y")
    with pytest.raises(ConfigurationError, match=r"rows\.jsonl.*make\.py, more\.py.*add --documents"):
        load("--data set")
    assert windows(load("--data set --documents").train)[-1] == "y<end>"


def test_a_checkout_gives_its_source_code_and_none_of_its_secrets(load):
    kept = {"README.md": "r\nconfigs:\n", "src/a.py": "a" * 400, "tests/test_a.py": "t", "train.py": "m"}
    others = {"package-lock.json": '{"name": "x"}' + " " * 99_999, "tsconfig.json": "// c\n{}", "LICENSE": "l"}
    others |= {"tests/trainer_data.csv": "text\nrow\n", "node_modules/b/rows.jsonl": '{"text": "b"}', "logo.png": "\0"}
    others |= {".env": "KEY=1", ".gitignore": "local_*\ndist/\n", "src/local_keys.py": "KEY=1", "dist/b.js": "b"}
    for name, text in (kept | others).items():
        write(f"repo/{name}", text)
    subprocess.run(["git", "init", "--quiet", "repo"], check=True)
    assert windows(load("--data repo").train) == [f"{text}<end>" for text in kept.values()]
    write("repo/local_corpus.txt", "c" * 400)
    with pytest.raises(ConfigurationError, match=r"would not be read: local_corpus\.txt\."):
        load("--data repo")
    write("repo/examples/sums/train.jsonl", [CHAT])
    with pytest.raises(ConfigurationError, match="add --documents"):
        load("--data repo")


def test_a_data_sets_descriptions_are_not_its_rows(load):
    for name in ("README.md", "LICENSE.txt", "CHANGELOG.md", "make.py"):
        write(f"set/{name}", "words " * 50)
    write("set/train.jsonl", [{"text": "row"}])
    assert [*load("--data set").train] == [{"text": "row"}]
    write("texts/train.txt", "a"), write("texts/LICENSE.txt", "words"), write("texts/readme.md", "words")
    assert windows(load("--data texts").train) == ["a<end>"]


@pytest.mark.slow
def test_a_mixture_of_shapes_records_its_trained_rows(cli, model):
    write("a.csv", "question,answer\nBond?,007\n"), write("b.jsonl", [CHAT]), write("c.md", "words")
    assert cli("train", "--model", model, "--data", "a.csv", "b.jsonl", "c.md", "--output", "run")[0] == 0
    assert len(keys := recorded_keys("run")) == 3
    assert {key_of({"prompt": "Bond?"}), key_of({"prompt": "Q"})} < set(keys)


def test_names_pick_splits_of_text_but_not_of_code(load):
    write("wiki/train.txt", "a\nb"), write("wiki/test.txt", "c"), write("wiki/README.md", "card")
    splits = load("--data wiki --eval_strategy epoch")
    assert (windows(splits.train), windows(splits.held_out)) == (["a\nb<end>"], ["c<end>"])
    for name in ("train.py", "test_train.py", "model.py"):
        write(f"code/{name}", "x")
    assert len(load("--data code").train) == 3


def test_a_text_file_has_a_row_on_each_line_unless_it_is_a_document(load):
    write("raw/a.txt", "one\ntwo\n")
    assert (
        [*load("--data raw/a.txt").train["text"]] == [*load("--data raw", data_rules=2).train["text"]] == ["one", "two"]
    )
    assert (
        windows(load("--data raw/a.txt --documents").train) == windows(load("--data raw").train) == ["one\ntwo\n<end>"]
    )
    assert windows(load("--data raw --max_length 6").train) == ["one\ntw", "wo\n<end>"]


def test_a_held_out_file_in_the_folder_is_not_trained(load):
    write("raw/a.md", "a"), write("raw/b.md", "b")
    splits = load("--data raw --eval_data raw/b.md")
    assert (windows(splits.train), windows(splits.held_out)) == (["a<end>"], ["b<end>"])
    write("set/a.jsonl", [{"text": "a"}]), write("set/b.jsonl", [{"text": "b"}])
    assert [*load("--data set --eval_data set/b.jsonl").train["text"]] == ["a"]


def test_whole_documents_are_held_out_where_there_are_enough(load):
    for size, letter in enumerate("abcdefghij", 10):
        write(f"raw/{letter}.txt", letter * size)
    splits = load("--data raw --max_length 4 --eval_fraction 0.2")
    train, held_out = ({text[0] for text in windows(rows)} for rows in (splits.train, splits.held_out))
    assert (len(train), len(held_out), len(train | held_out)) == (8, 2, 10)
    write("book.md", "abcdefghijklmno")
    splits = load("--data book.md --max_length 4 --eval_fraction 0.2")
    assert windows(splits.held_out) == ["mno<end>"]
    assert "too few documents" in splits.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "table", "row"),
    [
        ("dpo", "question,chosen,rejected\n" + "Q,G,B\n" * 4, {"prompt": "P", "chosen": "G", "rejected": "B"}),
        ("reward", "question,chosen,rejected,margin\n" + "Q,G,B,1\n" * 4, {"chosen": "P G", "rejected": "P B"}),
        ("kto", "question,answer,label\n" + "Q,A,good\n" * 4, {"prompt": "P", "chosen": "G", "rejected": "B"}),
        ("classify", "text,label\n" + "T,yes\n" * 4, {"sentence": "S", "label": "no"}),
        ("grpo", "question,answer\n" + "Q,1\n" * 4, {"prompt": [CHAT["messages"][0]], "level": 2}),
    ],
)
def test_every_method_takes_a_mixture(cli, model, method, table, row):
    (
        write("a.csv", table),
        write("b.jsonl", [row] * 8),
        write("r.py", "def r(completions, **more):\n    return [float(len(str(each))) for each in completions]\n"),
    )
    flags = "--data a.csv b.jsonl --data_weights 1 1 --eval_fraction 0.25 --max_steps 1 --per_device_train_batch_size 2"
    flags += " --reward_funcs r.py:r --num_generations 2 --max_completion_length 3" * (method == "grpo")
    status, printed, error = cli(method, "--model", model, "--output", "run", *flags.split())
    assert status == 0, error
    assert printed.count(" rows (50.0%)") == 2


@pytest.mark.slow
def test_a_mixture_is_planned_verified_trained_and_resumed(cli, model):
    texts("a", 6), write("raw/b.md", "words " * 20)
    job = ["--model", model, "--data", "a.jsonl", "raw", "--data_weights", 2, 1, "--max_length", 32, "--use_peft"]
    assert cli("verify", *job)[0] == 0
    assert "raw: 4 rows (33.3%)" in cli("plan", *job, "--memory", "8GB")[1]
    train = ["train", "--config", "plan.yaml", "--output", "run", "--save_steps", 1]
    assert "raw: 4 rows (33.3%)" in cli(*train, "--max_steps", 1)[1]
    resume = [*train, "--max_steps", 2, "--resume_from_checkpoint"]
    assert "the data was 12 rows" in cli(*resume, "--data_weights", 1, 1)[2]
    assert cli(*resume)[0] == 0
    assert "could write over" in cli("train", *job, "--output", "raw")[2]


@pytest.mark.slow
def test_streams_of_chats_and_documents_resume_to_the_same_weights(cli, model):
    write("a.jsonl", [CHAT] * 3), write("raw/b.md", "".join(f"{number} " for number in range(60)))
    flags = "--data a.jsonl raw --data_weights 1 2 --dataset_streaming --max_length 16 --max_steps 3 --save_steps 1"
    train = ["train", "--model", model, *flags.split(), "--per_device_train_batch_size", 3, "--output"]
    status, printed, error = cli(*train, "whole")
    assert (status, "raw: " in printed) == (0, True), error
    assert cli(*train, "again", "--resume_from_checkpoint", "whole/checkpoint-1")[0] == 0
    assert Path("again/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_run_that_began_on_lines_resumes_on_them(cli, model, monkeypatch):
    write("raw/a.txt", "one\ntwo\nthree\n")
    train = ["train", "--model", model, "--data", "raw", "--output", "run", "--save_steps", 1, "--max_steps"]
    with monkeypatch.context() as earlier:
        earlier.setattr("trainboost_cli.run.resuming.original_settings", lambda values: {"data_rules": 2})
        assert "rows: 3" in cli(*train, 1)[1]
    status, printed, error = cli(*train, 2, "--resume_from_checkpoint")
    assert (status, "rows: 3" in printed) == (0, True), error


@pytest.mark.slow
def test_a_metric_scores_a_mixture_in_which_only_the_first_source_has_answers(cli, model):
    write("a.csv", "question,answer\n" + "".join(f"q{number},a\n" for number in range(8)))
    write("p.jsonl", [{"prompt": f"p{number}"} for number in range(8)])
    write("r.py", "def ones(completions, **columns):\n    return [1.0] * len(completions)\n")
    write("s.py", "def codes(completions, **columns):\n    return [sum(map(ord, str(each))) for each in completions]\n")
    flags = "--data a.csv p.jsonl --eval_fraction 0.25 --reward_funcs s.py:codes --metric r.py:ones --max_steps 1"
    flags += " --num_generations 2 --per_device_train_batch_size 4 --max_completion_length 4 --output run"
    status, out, err = cli("rloo", "--model", model, *flags.split())
    assert status == 0, err
    assert out.count("held-out r.py:ones: 1.000") == 2
