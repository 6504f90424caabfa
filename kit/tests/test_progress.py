import os
import re
import subprocess
import sys

import pytest

from trainboost_kit.host.progress import Phase, phase, track

SCRIPT = """
from trainboost_kit.host import progress

progress._TICK, progress._NEXT_LINE = 0.01, 0
progress.show_progress()
for item in progress.track("ab", "Writing"):
    with progress.phase("Inner"):
        pass
    print(f"item {item}", flush=True)
    progress._STATUS.draw()
print("Saved.")
"""


def test_a_script_sees_nothing(capfd):
    with phase("Loading"):
        assert list(track(range(3), "Reading")) == [0, 1, 2]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("total", "done", "seconds", "expected"),
    [
        (None, 0, 0, "Reading..."),
        (None, 1200, 61, "Reading: 1,200, 0:01:01 so far"),
        (4000, 1000, 30, "Reading: 1,000 of 4,000, 0:01:30 left"),
    ],
)
def test_a_phase_says_how_far_it_is(monkeypatch, total, done, seconds, expected):
    monkeypatch.setattr("time.monotonic", lambda: seconds)
    assert str(Phase("Reading", total, done, began=0)) == expected


def test_a_log_gets_whole_lines_and_standard_output_none():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=60)
    assert done.stdout.split() == b"item a item b Saved.".split()
    assert done.stderr.startswith(b"Writing: 0 of 2\n")
    assert b"\nWriting: 1 of 2" in done.stderr
    assert b"\r" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_a_terminal_shows_phases_and_keeps_only_what_was_printed():
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, "-c", SCRIPT], stdout=theirs, stderr=theirs, timeout=60, check=True)
    shown = b""
    while b"Saved.\r\n" not in shown:
        shown += os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert re.search(rb"Writing: 0 of 2.*Inner\.\.\..*Writing: 1 of 2", shown, re.DOTALL)
    screen = []
    for line in shown.decode().split("\r\n"):
        visible = ""
        for text in line.split("\r"):
            visible = text + visible[len(text) :]
        screen.append(visible.rstrip())
    assert screen == ["item a", "item b", "Saved.", ""]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_a_terminal_gets_whole_lines_if_a_pipes_reader_may_print_on_it():
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, stderr=theirs, timeout=60, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert shown.startswith(b"Writing: 0 of 2\r\n")


def test_output_at_exit_does_not_wait_for_a_thread_that_died_with_the_lock():
    script = """
import atexit, sys, threading
from trainboost_kit.host import progress

progress.show_progress()
atexit._run_exitfuncs()
thread = threading.Thread(target=progress._STATUS.lock.__enter__)
thread.start(), thread.join()
print("last words", file=sys.stderr)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=20).stderr == b"last words\n"
