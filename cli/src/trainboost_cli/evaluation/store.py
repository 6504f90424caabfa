"""The output folder, with each finished row's results in SQLite, so that an evaluation goes on where it stopped."""

import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.run.ownership import claim
from trainboost_kit.data.fields import Example

SCORES, ANSWERS, COMPARISON, PAGE = "scores.json", "answers.jsonl", "comparison.json", "report.html"

_FILES = SCORES, ANSWERS, COMPARISON, PAGE
_DATABASE, _FORMAT_VERSION = "_trainboost_progress.sqlite", 1
_TABLES = """
CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS results (model, at, pass, value, PRIMARY KEY (model, at, pass));
"""


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._saved = database, 0.0

    def add(self, model: str, at: int, name: str, result: Example) -> None:
        """A kill loses only what was added in the second after the last commit."""
        self._database.execute("INSERT INTO results VALUES (?, ?, ?, ?)", (model, at, name, json.dumps(result)))
        if time.monotonic() - self._saved > 1:
            self._database.commit()
            self._saved = time.monotonic()

    def get(self, model: str, at: int) -> dict[str, Example]:
        """A row's results by pass, in the order in which they were added."""
        query = "SELECT pass, value FROM results WHERE model = ? AND at = ? ORDER BY rowid"
        return {name: json.loads(value) for name, value in self._database.execute(query, (model, at))}

    def count(self, model: str, name: str) -> int:
        query = "SELECT count(*) FROM results WHERE model = ? AND pass = ?"
        return self._database.execute(query, (model, name)).fetchone()[0]


@contextmanager
def open_store(folder: Path, facts: Mapping[str, Any], overwrite: bool) -> Iterator[Store]:
    """`facts` has all that decides the results. Those of other facts are refused, or with `overwrite` removed."""
    path, now = folder / _DATABASE, {name: json.dumps(value) for name, value in facts.items()}
    now["the version of trainboost"] = str(_FORMAT_VERSION)
    if folder.is_dir() and not path.exists() and any(each.name != ".lock" for each in folder.iterdir()):
        raise ConfigurationError(f"{folder} holds other files, and no evaluation. Choose another --output.")
    try:
        with claim(folder), closing(sqlite3.connect(path)) as database:
            for name in _FILES:
                for staged in folder.glob(f".{name}.????????.partial"):  # left by a kill
                    shutil.rmtree(staged)
            database.executescript(_TABLES)
            then = dict(database.execute("SELECT * FROM facts"))
            changed = [name for name in now if then.get(name, "null") != now[name]]  # an earlier release had fewer
            if changed and not overwrite and database.execute("SELECT 1 FROM results").fetchone():
                raise ConfigurationError(
                    f"{folder} holds an evaluation that differs from this one in {', '.join(changed)}. "
                    "Choose another --output, or add --overwrite to replace it."
                )
            if changed:
                for name in _FILES:
                    (folder / name).unlink(missing_ok=True)
                database.executescript("PRAGMA secure_delete = ON; DELETE FROM results; DELETE FROM facts;")
                database.executemany("INSERT INTO facts VALUES (?, ?)", now.items())
            try:
                yield Store(database)
            finally:
                database.commit()
    except sqlite3.DatabaseError as error:
        raise ConfigurationError(f"Can't use {path}: {error}. Free some space, or choose another --output.") from None
