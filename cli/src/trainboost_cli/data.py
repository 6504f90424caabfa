"""Reads the training data, and says what is wrong with it before any weights load."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import ConfigurationError

if TYPE_CHECKING:
    from trainboost_cli.job import Job

_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
_SHAPES = "'messages', 'prompt' and 'completion', or '{text}' (--dataset_text_field names another text column)"


def check_data_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        if _builder(path) is None:
            raise ConfigurationError(f"Can't tell the format of {name}. Use one of {', '.join(_BUILDERS)}.")
        if path.stat().st_size == 0:
            raise ConfigurationError(f"{name} is empty. Put one example on each line.")
    elif not path.exists() and (_builder(path) or name.startswith((".", "/", "~"))):
        raise ConfigurationError(f"The data file {name} doesn't exist. Check the path.")


def load_splits(job: Job) -> tuple[Any, Any]:
    """The training rows, and the held-out rows if the job evaluates."""
    from trl import get_dataset

    script = job.script
    # As in `trl sft`, a mixture wins over a name.
    source = "the `datasets` mixture" if job.mixture.datasets else script.dataset_name
    splits = get_dataset(job.mixture) if job.mixture.datasets else _load(source, script, script.dataset_config)
    train = _split(splits, script.dataset_train_split, source, "Choose one with --dataset_train_split.")
    _check_rows(train, source, job.args.dataset_text_field)
    held_out = None
    if job.eval_data:
        source, splits = job.eval_data, _load(job.eval_data, script, None)
        name = script.dataset_test_split if len(splits) > 1 else next(iter(splits))
        held_out = _split(splits, name, source, "Choose one with --dataset_test_split.")
    elif job.args.eval_strategy != "no":
        held_out = _split(splits, script.dataset_test_split, source, "Add --eval_data, or drop --eval_strategy.")
    if held_out is not None:
        _check_rows(held_out, source, job.args.dataset_text_field)
    return train, held_out


def _builder(path: Path) -> str | None:
    return _BUILDERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _load(name: str, script: Any, config_name: str | None) -> Any:
    import datasets

    path = Path(name)
    if path.is_file():
        return _load_file(path, script)
    try:
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        if (path / "state.json").exists():
            return {script.dataset_train_split: datasets.load_from_disk(name)}
        return datasets.load_dataset(name, name=config_name, streaming=script.dataset_streaming)
    except Exception as error:
        raise ConfigurationError(
            f"Can't load the data set '{name}': {_root_cause(error)}\nGive --data a file, a folder or a hub name."
        ) from error


def _load_file(path: Path, script: Any) -> Any:
    import glob

    import datasets

    builder, options = _builder(path), {}
    if builder != "parquet" and path.suffix != ".gz":
        options["encoding"] = _encoding(path, builder)
    try:
        if builder == "csv":
            options |= _csv_options(path, options.get("encoding"))
        files = {script.dataset_train_split: glob.escape(str(path.resolve()))}
        splits = datasets.load_dataset(builder, data_files=files, streaming=script.dataset_streaming, **options)
        return splits.filter(lambda row: any(row.values())) if builder == "csv" else splits  # a spreadsheet's blanks
    except Exception as error:
        cause = _first_bad_line(path, options["encoding"]) if builder == "json" and options else None
        raise ConfigurationError(f"Can't read {path}: {cause or _root_cause(error)}") from error


def _encoding(path: Path, builder: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        if builder == "json":
            raise ConfigurationError(f"{path} is UTF-16. Save it as UTF-8.")
        return "utf-16"
    return "utf-8-sig" if start == codecs.BOM_UTF8 and builder != "json" else "utf-8"


def _csv_options(path: Path, encoding: str | None) -> dict[str, Any]:
    """Every cell is text: "NA" is no missing value, and "007" no number."""
    import pandas

    columns = pandas.read_csv(path, nrows=0, encoding=encoding).columns
    return {"converters": dict.fromkeys(columns, str), "na_filter": False}


def _first_bad_line(path: Path, encoding: str) -> str | None:
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    is_one_document = text.lstrip().startswith(b"[")
    for number, line in enumerate([text] if is_one_document else text.splitlines(), 1):
        try:
            if line.strip():
                json.loads(line.decode(encoding))
        except UnicodeDecodeError as error:
            return f"line {number + line.count(10, 0, error.start)} is not UTF-8. Save the file as UTF-8."
        except json.JSONDecodeError as error:
            where = f"line {number + error.lineno - 1}, column {error.colno}"
            return f"{where} is not valid JSON ({error.msg}). Mend or remove it."
    return None


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8. Save it as UTF-8."
    return (str(error).strip() or f"it holds no rows ({type(error).__name__}).").splitlines()[0]


def _split(splits: Any, name: str, source: str, cure: str) -> Any:
    if name not in splits:
        raise ConfigurationError(f"{source} has no '{name}' split, only {', '.join(map(repr, splits))}. {cure}")
    return splits[name]


def _check_rows(rows: Any, source: str, text_field: str) -> None:
    first = next(iter(rows), None)
    if first is None:
        raise ConfigurationError(f"{source} has no rows. Add some examples.")
    shapes = (("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",), (text_field,))
    shape = next((shape for shape in shapes if set(shape) <= first.keys()), None)
    if shape is None:
        raise ConfigurationError(
            f"{source} has the columns {', '.join(map(repr, first))}. It needs {_SHAPES.format(text=text_field)}."
        )
    if not hasattr(rows, "data"):  # a stream can't be checked ahead
        return
    for column in shape:
        if not isinstance(first[column], str | list | None):
            raise ConfigurationError(f"'{column}' in {source} must hold text or a list, not {first[column]!r}.")
        if rows.data.column(column).null_count:
            number = rows.data.column(column).is_null().index(True).as_py() + 1
            raise ConfigurationError(f"Row {number} of {source} has no '{column}'. Fill it in, or remove the row.")
