import gzip

import pytest
from datasets import Dataset

from trainboost import ConfigurationError
from trainboost_cli.data import check_data_path, load_splits
from trainboost_cli.job import make_job, read_values

LINES = '{"text": "NA"}\n{"text": "007"}\n{"text": "é"}\n'
TEXTS = ["NA", "007", "é"]


def load(path):
    check_data_path(str(path))
    return list(load_splits(make_job(read_values({"dataset_name": str(path)}, [])))[0]["text"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a [1].JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", f"[{','.join(LINES.splitlines())}]".encode()),
        ("a.csv", "text,n\nNA,\n007,\n,\né,\n".encode("utf-8-sig")),
        ("a.txt", "NA\n007\né\n".encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load(tmp_path / name) == TEXTS


def test_parquet_and_folders(tmp_path):
    rows = Dataset.from_dict({"text": TEXTS})
    rows.to_parquet(tmp_path / "files/train.parquet")
    rows.save_to_disk(tmp_path / "saved")
    assert load(tmp_path / "files/train.parquet") == load(tmp_path / "files") == load(tmp_path / "saved") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": oops}\n', "line 2, column 10 is not valid JSON"),
        ("a.jsonl", LINES.encode("cp1252"), "line 3 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}\n', "Row 2 .* has no 'text'"),
        ("a.jsonl", b'{"question": "a"}\n', "has the columns 'question'. It needs 'messages'"),
        ("a.jsonl", b'{"text": 5}\n', "must hold text"),
        ("a.parquet", b"not parquet", "Can't read"),
        ("a.docx", b"PK", "Can't tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigurationError, match=message):
        load(tmp_path / name)
