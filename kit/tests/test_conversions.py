"""What people have becomes what the trainer wants, or is refused with its line."""

import json

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from trainboost import ConfigurationError
from trainboost_kit.data import tables
from trainboost_kit.data.examples import Reader

ARGUMENTS = '{"level": 30}'
TOOL = {"name": "dim", "parameters": {}}
USER, ANSWER = {"role": "user", "content": "Softer."}, {"role": "assistant", "content": "Done."}
CALL = {"type": "function", "function": {"name": "dim", "arguments": {"level": 30}}}
CLEAN = {
    "messages": [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"ok": 1}'},
        ANSWER,
    ],
    "tools": [{"type": "function", "function": TOOL}],
    "chat_template_kwargs": {},
}
QUOTED = {"name": "dim", "arguments": ARGUMENTS}


@pytest.fixture
def read(tmp_path):
    def run(*rows, reader=None, **flags):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list((reader or Reader.from_flags(flags)).read_file(tmp_path / "a.jsonl"))

    return run


def openai(call, result=None, answer=ANSWER):
    return [USER, {"role": "assistant", "content": None, **call}, result or CLEAN["messages"][2], answer]


@pytest.mark.parametrize(
    "row",
    [
        CLEAN,
        {"messages": openai({"tool_calls": [{"type": "function", "function": QUOTED}]}), "tools": CLEAN["tools"]},
        {
            "messages": openai({"function_call": QUOTED}, {"role": "function", "content": {"ok": 1}}),
            "functions": [TOOL],
        },
        {
            "messages": openai(
                {"tool_calls": json.dumps([QUOTED]), "weight": 1},
                answer={"role": "AI", "content": [{"type": "text", "text": "Do"}, {"type": "text", "value": "ne."}]},
            ),
            "tools": TOOL,
        },
        {
            "conversations": [
                {"from": "human", "value": "Softer."},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"ok": 1}'},
                {"from": "gpt", "value": "Done."},
            ],
            "tools": json.dumps([TOOL]),
        },
    ],
    ids=["clean", "OpenAI", "OpenAI's functions", "parts", "ShareGPT"],
)
def test_each_form_of_a_tool_conversation_gives_the_same_messages(read, row):
    assert read(row) == [CLEAN]


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("train", "training", "trainable", "loss")),
        *({key: 0} for key in ("weight", "loss_weight", "step_loss_mask")),
        {"masked": True},
        {"Weight": "0"},
        {"content": [{"type": "text", "text": "Done.", "train": False}]},
    ],
    ids=str,
)
def test_each_tools_mark_makes_a_message_context(read, mark):
    row = {"messages": [USER, {**ANSWER, **mark}, {**ANSWER, "masked": False, "loss": True}]}
    assert read(row)[0]["messages"] == [USER, {**ANSWER, "weight": 0}, ANSWER]


def test_alpacas_history_comes_before_the_question(read):
    row = {"system": "s", "instruction": "q", "output": "a", "history": [["Softer.", "Done."]]}
    assert read(row)[0]["prompt"] == [{"role": "system", "content": "s"}, USER, ANSWER, {**USER, "content": "q"}]
    assert read(row, reader=Reader(as_chat=False))[0]["prompt"] == "s\n\nSofter.\nDone.\nq\n"


def test_conversations_with_no_answer_are_counted(read):
    reader, rows = (
        Reader(),
        [{"messages": turns} for turns in ([USER, ANSWER], [USER], [USER, {**ANSWER, "content": " "}])],
    )
    assert len(read(*rows, reader=reader)) == 1
    assert reader.notes[-1].endswith("line 2 has no answer, or an empty one. Such rows are left out: 2.")
    assert len(read(*rows, reader=Reader(for_training=False))) == 3


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"attention_mask": [0, 1, 1]}, {"input_ids": [6, 7]}),
        ({"attention_mask": [1, 1, 0], "labels": [-100, 6, 7]}, {"input_ids": [5, 6], "labels": [-100, 6]}),
        ({"loss_mask": [False, False, True]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}),
        ({"labels": [5, 6, -100], "completion_mask": [0, 1, 1]}, {"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}),
    ],
    ids=str,
)
def test_masks_of_token_rows_are_honoured(read, row, expected):
    assert read({"input_ids": [5, 6, 7], **row}) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6], "labels": [5]}, "has 2 'input_ids' but 1 'labels'"),
        ({"input_ids": [5, 10]}, "has 10 in 'input_ids', whose values must be from 0 to 9"),
        ({"input_ids": [5, -100]}, "has -100 in 'input_ids'"),
        ({"input_ids": [5, 6], "labels": [-1, 6]}, "has -1 in 'labels'"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "has 2 in 'attention_mask'"),
        ({"input_ids": [5, 6], "seq_lengths": [1, 2]}, "don't add up"),
        ({"messages": [USER, {**ANSWER, "weight": 0.5}]}, "weight of 0.5 in message 2"),
        ({"messages": [USER, {**ANSWER, "train_detail": [{"train": False}]}]}, "'train_detail' in message 2"),
        ({"messages": [{**USER, "content": [{"type": "image_url"}]}, ANSWER]}, "part of type 'image_url' in message 1"),
        (
            {"messages": openai({"function_call": {"name": "dim", "arguments": "{level"}})},
            "no valid JSON in 'arguments'",
        ),
        ({"prompt": "q", "completion": "a", "label": False}, "trainboost kto"),
        ({"messages": [USER, ANSWER], "kto_tag": True}, "trainboost kto"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "trainboost dpo"),
        ({"text": "t", "Label": 0}, "class labels"),
        ({"question": "q", "answer": "a", "image": "cat.png"}, "images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_train_wrongly_is_refused(read, row, message):
    with pytest.raises(ConfigurationError, match=f"a.jsonl, line 1 .*{message}"):
        read(row, reader=Reader(vocabulary=10))


def test_another_methods_column_counts_on_any_row_unless_the_columns_are_named(read):
    rows = [{"text": "a", "images": []}, {"text": "b", "images": ["cat.png"]}]
    with pytest.raises(ConfigurationError, match="line 2 has a column 'images'"):
        read(*rows)
    assert read(*rows, dataset_text_field="text") == [{"text": "a"}, {"text": "b"}]


def test_numbers_in_json_keep_their_written_form(tmp_path):
    written = ["3.10", "0.00001", "1e5", "true", "7"]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": {each}}}\n' for each in written))
    assert [row["text"] for row in Reader().read_file(tmp_path / "a.jsonl")] == written


def test_numbers_in_a_workbook_read_as_they_are_shown(tmp_path):
    cells = {
        "7.50%": (0.075, "#,##0.00%"),
        "-50.00%": (-0.5, "0.00%;-0.00%"),
        "1,234.50": (1234.5, "#,##0.00"),
        "00501-1234": (5011234, "00000\\-0000"),
        "(555) 010-0199": (5550100199, "\\(000\\) 000\\-0000"),
        "($3.00)": (-3, '"$"0.00_);[Red]\\("$"0.00\\)'),
        "2.50 €": (2.5, "0.00\\ [$€-407]"),
        "-1.2345": (-1.2345, "0.00"),
        "0.00001": (1e-5, "General"),
        "1200": (1200, "0.00E+00"),
    }
    book = openpyxl.Workbook()
    book.active.append(["text"])
    for row, (value, pattern) in enumerate(cells.values(), 2):
        book.active.cell(row, 1, value).number_format = pattern
    book.save(tmp_path / "a.xlsx")
    assert [row["text"] for row in Reader().read_file(tmp_path / "a.xlsx")] == list(cells)


def test_a_stray_cell_far_to_the_right_widens_no_row(tmp_path, monkeypatch):
    book, seen, shown = openpyxl.Workbook(), [], tables.cell_text
    for row in [["question", "answer"], *[["q", "a"]] * 99]:
        book.active.append(row)
    book.active["XFD1"].font = book.active["XFD90"].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "a.xlsx")
    monkeypatch.setattr(tables, "cell_text", lambda cell: seen.append(1) or shown(cell))
    assert len(list(Reader().read_file(tmp_path / "a.xlsx"))) == 99
    assert len(seen) < 17_000  # the header is read to the sheet's edge, once


@pytest.mark.parametrize("name", ["Text", "messages"])
def test_a_data_cell_never_becomes_the_header(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"Q,A,Format\n2+2?,4,Number\nSky?,Blue,{name}\nSea?,Green,Word\n")
    with pytest.raises(ConfigurationError, match="line 1 has the columns 'Q', 'A', 'Format'"):
        list(Reader().read_file(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("title", "flags"), [("Exported,2024-01-01", {}), ("Export,March", {"dataset_text_field": "text"})]
)
def test_a_title_of_two_cells_hides_no_header(tmp_path, title, flags):
    (tmp_path / "a.csv").write_text(f"{title}\nid,text\n1,hello\n")
    assert list(Reader.from_flags(flags).read_file(tmp_path / "a.csv")) == [{"text": "hello"}]


def test_trls_default_text_field_names_no_column(read):
    with pytest.raises(ConfigurationError, match="trainboost kto"):
        read({"prompt": "q", "completion": "a", "label": False}, dataset_text_field="text")


def test_a_history_in_prose_is_no_conversation(read):
    reader, row = Reader(), {"question": "q", "answer": "a", "history": "smoker"}
    assert len(read(row, reader=reader)[0]["prompt"]) == 1
    assert reader.notes[-1] == "'history' is not used where it holds no list."
    named = read(row, prompt_column=["question", "history"], completion_column="answer")
    assert named[0]["prompt"] == [{**USER, "content": "q\n\nsmoker"}]


def test_parquet_gives_a_call_no_arguments_of_other_calls(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {key: 1}}} for key in "xy"]
    rows = [{"messages": [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [row["messages"] for row in Reader().read_file(tmp_path / "a.parquet")] == [row["messages"] for row in rows]
