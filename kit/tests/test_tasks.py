"""The shapes in which people have pairs, verdicts, prompts and classes."""

import pytest

from trainboost_kit.data.fields import RowError, canonical
from trainboost_kit.data.shapes import Columns
from trainboost_kit.data.tasks import find_shape

ASK, GOOD, BAD = ({"role": role, "content": text} for role, text in (("user", "Q"), *(("assistant", x) for x in "GB")))
HUMAN = [{"from": "human", "value": "Q"}]


def read(task, row, **columns):
    shape = find_shape(task, list(row), Columns(**columns))
    example = shape.read({canonical(name): value for name, value in row.items()})
    return {name: value for name, value in example.items() if value or name == "label"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"Question": "Q", "Chosen": "G", "Rejected": "B"},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"conversations": HUMAN, "chosen": {"from": "gpt", "value": "G"}, "rejected": {"from": "gpt", "value": "B"}},
        {"prompt": '[{"role": "user", "content": "Q"}]', "chosen": "G", "rejected": "B"},
        {"messages": [ASK, GOOD], "rejected_response": "B"},
        {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_pairs(row):
    assert read("pairs", row) == {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}


@pytest.mark.parametrize(
    ("label", "verdict"), [(True, True), (1, True), (" Good", True), ("TRUE", True), (0.0, False), ("bad", False)]
)
@pytest.mark.parametrize("row", [{"question": "Q", "answer": "G"}, {"messages": [ASK, GOOD]}])
def test_verdicts(row, label, verdict):
    assert read("verdicts", {**row, "label": label}) == {"prompt": [ASK], "completion": [GOOD], "label": verdict}


def test_a_prompt_keeps_its_columns_and_loses_its_answer():
    assert read("prompts and columns", {"question": "Q", "Solution": 4})["columns"]["Solution"] == 4
    assert read("prompts", {"messages": [ASK, GOOD]}) == {"prompt": [ASK]}


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (("sentence1", "sentence2"), {}),
        (("question", "sentence"), {}),
        (("text", "hypothesis"), {}),
        (("query", "text"), {}),
        (("title", "content"), {}),
        (("title", "text"), {}),
        (("premise", "hypothesis"), {"text": "premise"}),
        (("a", "b"), {"text": "a", "text_pair": "b"}),
    ],
)
def test_a_pair_of_texts(names, columns):
    row = {names[0]: "one", names[1]: "two", "label": "x"}
    assert read("classes", row, **columns) == {"text": "one", "text_pair": "two", "label": "x"}


@pytest.mark.parametrize("others", [["content"], ["answer"], ["title", "abstract"]])
def test_no_text_goes_unread_unless_the_columns_are_named(others):
    row = {"text": "one", "label": "x", **dict.fromkeys(others, "two")}
    with pytest.raises(RowError, match=f"'{others[-1]}'.*--text_column.*--text_pair_column"):
        read("classes", row)
    assert read("classes", row, text="text") == read("classes of one text", row) == {"text": "one", "label": "x"}


def test_a_class_is_its_name():
    assert read("classes", {"Review": "fine", "sentiment": 2.0}) == {"text": "fine", "label": "2"}
    assert read("classes", {"a": "fine", "b": "x "}, text="a", label="b") == {"text": "fine", "label": "x"}


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("pairs", {"question": "Q", "answer": "G"}, "`trainboost sft` trains on them"),
        ("pairs", {"prompt": "Q", "chosen": "G", "rejected": "G"}, "teaches nothing"),
        ("pairs", {"chosen": [ASK, GOOD], "rejected": [BAD]}, "Make them alike"),
        ("pairs and margins", {"prompt": "Q", "chosen": "G", "rejected": "B", "margin": "big"}, "Write a number"),
        ("verdicts", {"prompt": "Q", "completion": "G", "label": 3}, "neither good nor bad"),
        ("classes", {"text": "T", "label": ["a", "b"]}, "one label"),
    ],
)
def test_what_does_not_fit_is_named(task, row, message):
    with pytest.raises(RowError, match=message):
        read(task, row)
