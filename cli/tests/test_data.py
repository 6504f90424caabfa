"""From files, folders and hub names to the trainer's rows, and what is shown of them."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.data import load_splits
from trainboost_cli.job.flags import check_data_path
from trainboost_cli.job.loading import gather_inputs
from trainboost_cli.job.rendering import Template
from trainboost_cli.report.summary import summarize
from trainboost_cli.run.building import build_trainer
from trainboost_kit.testing.models import END, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [{"Question": "Namibia?", "Answer": "NA"}, {"Question": "Bond?", "Answer": "007"}]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make(data, *flags, model="any"):
    check_data_path(str(data))
    return make_job(read_values({"dataset_name": str(data), "model_name_or_path": str(model)}, [*map(str, flags)]))


def load(data, *flags, template=None, **own):
    job = make(data, *flags)
    vars(job).update(own)
    return load_splits(job, TOKENIZER, Template(TOKENIZER, template))


@pytest.mark.parametrize("form", ["files [1]", "saved", "saved splits", "hub", "stream", "hub stream"])
def test_each_source_gives_the_clean_files_rows(tmp_path, monkeypatch, form):
    clean, rows, source = load(write(tmp_path / "clean.jsonl", ROWS)).train, Dataset.from_list(ROWS), tmp_path / form
    assert clean[1]["completion"] == [{"role": "assistant", "content": "007"}]
    if form.startswith("files"):
        write(source / "train-1.jsonl", ROWS[:1])
        write(source / "test.jsonl", [{"question": "held", "answer": "out"}])
        (source / "train-2.csv").write_text("question;answer\nBond?;007\n", encoding="utf-16")
    elif form.startswith("saved"):
        (rows if form == "saved" else DatasetDict(train=rows)).save_to_disk(source)
    elif form == "stream":
        source = tmp_path / "clean.jsonl"
    else:
        served, source = {"someone/quiz": rows}, "someone/quiz"
        monkeypatch.setattr(
            datasets,
            "load_dataset",
            lambda path, name, streaming: {"train": served[path].to_iterable_dataset() if streaming else served[path]},
        )
    found = load(source, *["--dataset_streaming"] * ("stream" in form)).train
    # A stream of conversations is tokenised as it is read.
    tokens = ("input_ids", "labels", "trainboost_trees") if "stream" in form else ()
    assert [{name: row[name] for name in row if name not in tokens} for row in found] == list(clean)


def test_tools_and_uneven_messages_survive_the_cache(tmp_path):
    function = {"name": "add", "arguments": {"a": [0.3, 1e-12], "b": "2"}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    tools = [{"type": "function", "function": {"name": "add"}}]
    rows = [
        {"messages": [{"role": "assistant", "content": "1"}], "tools": None, "chat_template_kwargs": {}},
        {"messages": [call], "tools": tools, "chat_template_kwargs": {"thinking": False}},
    ]
    assert list(load(write(tmp_path / "a.jsonl", rows), template="{{ messages }}{{ tools }}").train) == rows
    assert list(load(write(tmp_path / "a.jsonl", [{"text": "changed"}])).train) == [{"text": "changed"}]


def test_notes_come_from_the_cache_too(tmp_path):
    path = write(tmp_path / "a.jsonl", [*ROWS, {"Question": "why?", "Answer": ""}])
    assert load(path).notes == load(path).notes
    assert "line 3 has no 'answer'" in load(path).notes[-1]


def test_a_folders_unread_files_are_named(tmp_path):
    write(tmp_path / "rows/a.jsonl", ROWS)
    (tmp_path / "rows/b.txt").write_text("notes")
    assert load(tmp_path / "rows").notes[0].endswith(": b.txt.")
    write(tmp_path / "rows/staff_training.jsonl", ROWS)
    write(tmp_path / "rows/old/test.jsonl", ROWS)
    assert load(tmp_path / "rows", accept_data_loss=True).notes[0].endswith(": a.jsonl, b.txt, old/test.jsonl.")


def test_eval_fraction_holds_out_the_same_rows_each_time(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(20)])
    assert load(path).held_out is None
    first, second = (load(path, eval_fraction=0.2) for _ in range(2))
    assert (len(first.train), len(first.held_out), list(first.held_out)) == (16, 4, list(second.held_out))
    assert not set(first.train["text"]) & set(first.held_out["text"])
    with pytest.raises(ConfigurationError, match="leaves none"):
        load(path, eval_fraction=0.99)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.jsonl", "", "is empty"), ("a.csv", "text\n\n", "has no rows"), ("a.docx", "PK", "Can't tell the format")],
)
def test_a_file_with_nothing_to_read(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigurationError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("flags", "cut", "unlabelled"),
    [
        (["--max_length", 100], 0, 0),
        (["--max_length", 12], 2, 1),
        (["--max_length", 12, "--truncation_mode", "keep_end"], 2, 0),
        (["--max_length", 12, "--completion_only_loss", "false"], 2, 0),
    ],
)
def test_the_summary_counts_what_the_trainer_gets(tmp_path, model, flags, cut, unlabelled):
    """Rows that truncation or the template leaves without labels are counted."""
    rows = [{"question": "q" * asked, "answer": "a" * answered} for asked, answered in ((1, 2), (2, 20), (30, 1))]
    job = make(write(tmp_path / "a.jsonl", rows), *flags, "--output_dir", tmp_path, model=model)
    job.allocator, job.accept_data_loss = "system", True
    inputs = gather_inputs(job)
    summary = summarize(job, inputs.processor, inputs.splits)
    caches = set(Path(inputs.splits.train.cache_files[0]["filename"]).parent.iterdir())
    labels = build_trainer(job, inputs=inputs)[0].train_dataset["labels"]
    assert (summary.cut, summary.unlabelled, sorted(summary.lengths)) == (cut, unlabelled, [9, 28, 37])
    assert summary.labels == sum(label != -100 for row in labels for label in row[1:])
    assert summary.tokens == sum(map(len, labels))
    assert summary.example == ("u[[:q<end>a:aa<end>]]" if "false" in flags else "u:q<end>a:[[aa<end>]]")
    # Only cutting and filtering are left for the trainer.
    assert len(set(next(iter(caches)).parent.iterdir()) - caches) == 2


def test_a_run_with_no_labelled_row_stops_before_the_weights_load(cli, job, monkeypatch):
    monkeypatch.delattr("trainboost_cli.job.loading.create_model_from_path")
    status, _, error = cli("train", *job, "--max_length", 4)
    assert status == 2
    assert "No row has a token to train on within --max_length 4" in error


@pytest.mark.parametrize("template", [True, False])
def test_padding_that_equals_the_end_token_hides_no_label(tmp_path, template):
    """The first answer token and the final end token are still trained."""
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = None, tokenizer.chat_template if template else None
    for part in (tiny_model(), tokenizer):
        part.save_pretrained(tmp_path / "model")
    job = make(write(tmp_path / "a.jsonl", ROWS), "--output_dir", tmp_path, model=tmp_path / "model")
    job.allocator = "system"
    trainer, framework = build_trainer(job)
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert batch["input_ids"][1, -1] == END == trainer.processing_class.pad_token_id
    assert [tokenizer.decode(row[row != -100]) for row in batch["labels"]] == ["NA<end>", "007<end>"]
    scores = trainer.model(**batch, fused_lm_head=True)
    assert (scores.log_probs != 0).sum(1).tolist() == [3, 4]
    assert framework.report()["FusedOpsPlugin"].patches["lm_head"].active


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_memory_is_flat_from_100_000_rows_to_a_million(tmp_path, suffix):
    """The process's own. Pages of the cache's files count as resident too, but the system can take them back."""
    program = """
import re, sys, threading, time
from trainboost_cli.job import data
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_kit.testing.models import tiny_tokenizer
seen = []
def watch():
    while True:
        seen.append(1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.02)
threading.Thread(target=watch, daemon=True).start()
for path in sys.argv[1:]:
    job = make_job(read_values({"dataset_name": path}, []))
    print(len(data.load_splits(job, tiny_tokenizer(), None).train), max(seen))
"""
    start, row, end = {
        "json": ("[", '{{"text": "{} {}"}},', "]"),
        "csv": ("id,text\n", "{},{}\n", ""),
    }[suffix]
    paths = [tmp_path / f"{count}.{suffix}" for count in (100_000, 1_000_000)]
    for path in paths:
        path.write_text(start + "".join(row.format(n, "word " * 40) for n in range(int(path.stem))) + end)
    out = subprocess.run([sys.executable, "-c", program, *paths], check=True, capture_output=True, text=True).stdout
    few, small, many, large = map(int, out.split())
    assert (few, many) == (100_000, 1_000_000)
    assert large - small < 0.1 * paths[1].stat().st_size
