"""Files and folders appear whole or not at all."""

import os

import pytest

from trainboost_kit.host.files import atomic, write_atomic


def fill(staged, then=lambda: None):
    staged.mkdir()
    (staged / "weights").write_text("new")
    then()


def test_a_file_is_flushed_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    path, seen = tmp_path / "a.txt", []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(path.read_text()))
    write_atomic(path, "new")
    assert (seen, path.read_text(), list(tmp_path.iterdir())) == (["old"], "new", [path])


def test_a_folder_appears_only_if_its_block_succeeds(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic(tmp_path / "model") as staged:
        fill(staged, then=lambda: 1 / 0)
    assert not list(tmp_path.iterdir())
    with atomic(tmp_path / "model") as staged:
        fill(staged)
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "weights"]
