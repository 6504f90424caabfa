"""Every form of a data file gives the clean file's examples, or a message with the file, line and cause."""

import csv
import gzip
import io
import json
import random
import re

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from trainboost import ConfigurationError
from trainboost_kit.data import json_rows, text
from trainboost_kit.data.examples import Reader

PAIRS = [
    ("Code for Namibia?", "NA"),
    ("Bond's number?", "007"),
    ('Say "café, crème; thé"', "Voilà: déjà vu,\nà bientôt\t€5"),
    ("=1+1", "null"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXTRAS = {"tools": None, "chat_template_kwargs": {}}


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def chat(question, answer):
    return {"prompt": turns(question, answer)[:1], "completion": turns(question, answer)[1:], **EXTRAS}


CLEAN = [chat(*pair) for pair in PAIRS]


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes on this export"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row):
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
            cell.number_format = {7: "000", 0.25: "0%", 1.5: "0.00"}.get(cell.value, cell.number_format)
    book.save(out)
    return out.getvalue()


def columnar(rows):
    out = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(name, content, reader=None, **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list((reader or Reader.from_flags(flags)).read_file(tmp_path / name))

    return run


FORMS = {
    "lines.jsonl": lines(),
    "lines.json": lines(),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "empty rows.jsonl": "\n{}\n" + lines().replace("\n", "\n\n") + '{"question": "", "answer": null}',
    "names.jsonl": lines([{" Question ": question, "ANSWER": answer, "id": 1} for question, answer in PAIRS]),
    "joined.jsonl": lines(ROWS[:2]).encode("utf-8-sig") + lines(ROWS[2:]).encode("utf-8-sig"),
    "commas.csv": table(),
    "UPPER.CSV": table(),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Quiz, exported today\n\n" + table(delimiter=";"),
    "title that is a name.csv": "Text\n" + table(),
    "empty rows.csv": ",\n" + table(rows=[(), *PAIRS[:2], ("", ""), (" ",), *PAIRS[2:]]),
    "a cell that is a name.csv": table(("", "question", "answer", "type"), [(1, *pair, "text") for pair in PAIRS]),
    "names.csv": table((" Question", "ANSWER ")),
    "spare columns.csv": table(("", "question", "answer", ""), [("", *pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:2]) + table(rows=PAIRS[2:]),
    "zipped.jsonl.gz": gzip.compress(lines().encode()),
    "zipped.csv.gz": gzip.compress(table().encode("utf-16")),
    "book.xlsx": workbook(quiz=[["Quiz"], [], ["Question", "Answer"], PAIRS[0], [], [PAIRS[1][0], 7], *PAIRS[2:]]),
    "columns.parquet": columnar(ROWS),
    **{
        f"{encoding} {name}": content.replace("\n", ending).encode(encoding)
        for name, content in (("text.csv", table(delimiter=";")), ("text.jsonl", lines()))
        for encoding, ending in zip(
            ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-8"), ["\r\n"] * 4 + ["\r"], strict=True
        )
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_files_examples(read, name):
    assert read(name, FORMS[name]) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1252", ("It\u2019s how much?", "That\u2019s £5, or about €6")),
        ("cp1252", ("Welche Größe hätten Sie gern?", "Groß \u2013 für 5 €")),
        ("cp1250", ("Czy mógłbyś powtórzyć?", "Oczywiście, proszę bardzo")),
        ("cp1251", ("Привет, как дела?", "Хорошо")),
        ("cp932", ("こんにちは、元気ですか", "はい")),
    ],
)
def test_a_code_page_is_found_and_named(read, encoding, pair):
    reader = Reader()
    assert read("a.csv", table(rows=[pair] * 20).encode(encoding), reader)[-1] == chat(*pair)
    assert re.search(r"read as cp\d+\. If that is wrong, add --data_encoding", reader.notes[0])
    assert read("a.csv", table(rows=[("é", "b")]).encode("cp850"), data_encoding="cp850") == [chat("é", "b")]


@pytest.mark.parametrize(
    ("row", "expected", "flags"),
    [
        ({"messages": turns("q", "a")}, {"messages": turns("q", "a"), **EXTRAS}, {}),
        (
            {"system": "s", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            {"messages": [{"role": "system", "content": "s"}, *turns("q", "a")], **EXTRAS},
            {},
        ),
        ({"instruction": "q", "input": "", "output": "a", "text": "q a"}, chat("q", "a"), {}),
        ({"instruction": "q", "input": "i", "output": "a"}, chat("q\n\ni", "a"), {}),
        ({"instruction": "q", "context": "c", "response": "a"}, chat("q\n\nc", "a"), {}),
        ({"prompt": "q", "completion": " a"}, {"prompt": "q", "completion": " a"}, {}),
        (chat("q", "a"), chat("q", "a"), {}),
        ({"question": "q", "answer": 42}, chat("q", "42"), {}),
        ({"text": "t", "url": "u"}, {"text": "t"}, {}),
        ({"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [5, 6], "labels": [-100, 6]}, {}),
        (
            {"My Q": "q", "b": "i", "c": "a"},
            chat("q\n\ni", "a"),
            {"prompt_column": ["my_q", "b"], "completion_column": "C"},
        ),
        ({"log": turns("q", "a")}, {"messages": turns("q", "a"), **EXTRAS}, {"messages_column": "log"}),
        ({"question": "q", "answer": "a"}, chat("q", "a"), {"dataset_text_field": "text"}),
        ({"question": "q", "answer": "a"}, {"text": "a"}, {"dataset_text_field": "answer"}),
    ],
)
def test_shapes(read, row, expected, flags):
    assert read("a.jsonl", lines([row]), **flags) == [expected]


def test_cells_as_people_fill_them(read):
    assert (
        read("a.txt", "one, two\r\n\r\nNA")
        == read("a.csv", "text\none, two\nNA\n")
        == [
            {"text": "one, two"},
            {"text": "NA"},
        ]
    )
    assert read("a.csv", "text\nsome, text\n") == [{"text": "some, text"}]
    assert read("a.csv", 'question, answer\nq, "a, b"\n') == [chat("q", "a, b")]
    assert read("a.csv", table(["messages"], [[json.dumps(turns("q", "a"))]]))[0]["messages"] == turns("q", "a")
    assert read("a.csv", table(), Reader(as_chat=False))[0] == {"prompt": "Code for Namibia?\n", "completion": "NA"}
    book = workbook(a=[["text"], [0.25], [1.5], [3], [True], [0.1 + 0.2]], b=[["text"], ["other"]])
    assert [row["text"] for row in read("a.xlsx", book, dataset_config="a")] == ["25%", "1.50", "3", "TRUE", "0.3"]


def test_rows_with_a_blank_cell_are_counted(read):
    reader = Reader()
    assert read("a.csv", table(rows=[("a\nb", "c"), ("q", ""), ("", "a")]), reader) == [chat("a\nb", "c")]
    assert reader.notes[-1].endswith("a.csv, line 4 has no 'answer'. Such rows are left out: 2.")
    assert len(read("a.csv", "id,text,body\n1,a,\n2,,b\n3,,\nTotal,,3\n", reader)) == 1
    assert reader.notes[-1].endswith("a.csv, line 3 has no 'text'. Such rows are left out: 1.")


def test_rows_may_differ_in_their_keys(read):
    rows = [{"question": "lost"}, ROWS[0], {"text": "t"}, {"other": "b"}, {"Instruction": "q", "output": "a", "n": 1}]
    reader = Reader()
    assert read("a.jsonl", lines(rows), reader) == [CLEAN[0], {"text": "t"}, chat("q", "a")]
    assert reader.notes[-1].endswith("line 1 has no 'answer'. Such rows are left out: 2.")
    assert read("a.parquet", columnar([{**dict.fromkeys(("text", *ROWS[0])), **row} for row in rows[1:3]])) == [
        CLEAN[0],
        {"text": "t"},
    ]
    alpaca = {"instruction": "q", "output": "a", "text": "q a"}
    assert read("a.jsonl", lines([alpaca, {**alpaca, "output": ""}])) == [chat("q", "a")]
    assert read("a.jsonl", lines([ROWS[0], {**ROWS[0], "text": "t"}]), Reader(rules=1)) == [CLEAN[0]] * 2


@pytest.mark.parametrize(
    ("fewer", "expected"), [({"input": "i", "output": "a"}, chat("i", "a")), ({"text": "t"}, {"text": "t"})]
)
def test_the_order_of_rows_does_not_decide_their_shapes(read, fewer, expected):
    rows = [{"instruction": "q", "input": "i", "output": "a", "text": "q i a"}, fewer]
    assert read("a.jsonl", lines(rows)) == read("a.jsonl", lines(rows[::-1]))[::-1] == [chat("q\n\ni", "a"), expected]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("naïve", "cp1252"), ("São Paulo", "cp1252"), ("it\u2019s £5", "cp1252"), ("Хорошо, спасибо", "cp1251")],
)
def test_one_accented_line_decides_the_encoding(read, word, encoding):
    rows = [*((f"What is {n} plus {n}?", f"It is {2 * n}.") for n in range(30)), ("Say it", f"Here is {word} for you")]
    assert read("a.csv", table(rows=rows).encode(encoding))[-1] == chat(*rows[-1])


def test_an_unsure_encoding_stops(read):
    content = table(rows=[("Say it", "Here is déjà vu for you")]).encode("cp1252")
    with pytest.raises(ConfigurationError, match=r"may be .*cp1252.*--data_encoding"):
        read("a.csv", content)
    assert read("a.csv", content, data_encoding="cp1252") == [chat("Say it", "Here is déjà vu for you")]


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize(
    ("words", "encoding"), [("I\u015f\u0131k ağaç şeker çok", "cp1254"), ("Größe für Äpfel", "cp850")]
)
def test_a_wrong_guess_at_the_encoding_stops(read, words, encoding, count):
    with pytest.raises(ConfigurationError, match="--data_encoding"):
        read("a.csv", table(rows=[(f"What is {n}?", words) for n in range(count)]).encode(encoding))


def test_json_rows_survive_any_cut_between_blocks(read, monkeypatch):
    draw = random.Random(0)
    rows = [
        {"text": "x" + "".join(draw.choices('ab"\\\n]é\U0001f600', k=draw.randrange(30))), "n": True} for _ in range(40)
    ]
    for size in range(1, 40, 3):
        monkeypatch.setattr(json_rows, "_BLOCK", size)
        monkeypatch.setattr(text, "ROW_LIMIT", 400 + size)  # a long line then comes in pieces
        for content in (json.dumps(rows), json.dumps(rows, indent=1), lines(rows)):
            assert read("a.json", content) == [{"text": row["text"]} for row in rows]


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n{"text": oops}\n', "line 2, column 10 is not valid JSON"),
    ("a.jsonl", '{"text": "a"\n{"text": "b"}\n', "in the row that starts on line 1"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "ends on line 2, with its array still open"),
    ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]', "line 2 goes on after the array"),
    ("a.jsonl", '{"text": "a"}\n5', "line 2 holds a int"),
    ("a.jsonl", '{"text": {"a": 1}}', "line 1 has a dict in 'text'"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1 has half of a character"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1 is nested too deeply"),
    ("a.jsonl", '{"words": "a"}', "line 1 has the columns 'words', which make no known shape"),
    ("a.jsonl", lines([{"messages": [{"role": "user", "content": None}]}]), "no content in message 1"),
    ("a.csv", "question,answer\nq,a\nq,one, two\n", "line 3 has 3 cells, but the header names 2"),
    ("a.csv", "question,answer\nq,a\nrest of a cell\n", "line 3 has 1 cell, but"),
    ("a.csv", 'question,answer\nq,"a\nq,a\n', "line 2 has a quote that never closes"),
    ("a.tsv", 'question\tanswer\nq\t"Hi" he said\n', "line 2 has a stray quote"),
    ("a.csv", "question,answer,Answer\nq,a,b\n", "line 1 has two columns named 'answer'"),
    ("a.csv", "question,answer,text\nq,a,t\n", "several ways"),
    ("a.csv", "Title\nq;a\n1;2\n", "line 2 has the columns 'q', 'a'"),
    ("a.csv", workbook(), "line 1 is not utf-8 text. Check that its suffix"),
    ("a.csv.gz", gzip.compress(table().encode())[:-12], "cut short"),
    ("a.xlsx", table(), "not a readable workbook"),
    ("a.xlsx", workbook(a=[["text"]], b=[["text"]]), "sheets 'a', 'b'. Choose one"),
    ("a.parquet", "not parquet", "as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_what_is_broken_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(ConfigurationError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_an_overlong_row_is_refused_without_reading_it_all(read, name, start, monkeypatch):
    sizes, stock = [], text._read
    monkeypatch.setattr(text, "_read", lambda *args: sizes.append(len(piece := stock(*args))) or piece)
    bomb = gzip.compress(start.encode()) + gzip.compress(b"a" * (1 << 20)) * 4000
    with pytest.raises(ConfigurationError, match="longer than the 8,388,608 characters"):
        read(f"{name}.gz", bomb)
    assert sum(sizes) < 6 * text.ROW_LIMIT


def test_what_follows_the_detected_start_is_held_to_its_encoding(read, monkeypatch):
    monkeypatch.setattr(text, "_DETECTED_BYTES", 100)
    start = b"plain\n" * 50
    assert read("a.txt", start + "déjà".encode())[-1] == {"text": "déjà"}
    with pytest.raises(ConfigurationError, match="line 51 is not utf-8"):
        read("a.txt", start + "déjà".encode("cp1252"))


@pytest.mark.parametrize(
    "pairs",
    [
        [
            ("¿Cuál es la capital de España?", "Es Madrid."),
            ("¿Cuántos días tiene un año?", "Trescientos sesenta y cinco."),
        ],
        [("Où est la bibliothèque ?", "Elle est près de l'église."), ("Ça coûte combien ?", "Ça coûte 5 €.")],
        [("Qual é a capital do Brasil?", "A capital é Brasília."), ("Onde fica a estação?", "Fica perto da praça.")],
    ],
    ids=["Spanish", "French", "Portuguese"],
)
def test_a_short_western_spreadsheet_is_read(read, pairs):
    assert read("a.csv", table(rows=pairs).encode("cp1252")) == [chat(*pair) for pair in pairs]
