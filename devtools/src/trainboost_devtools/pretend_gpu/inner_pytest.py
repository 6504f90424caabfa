"""Runs one test under a pytest of its own, so that its fixtures live in the process that has the simulated GPU."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any


def run_test(root: Path, test: str) -> tuple[str, str]:
    """Whether it "passed", "failed" or was "skipped", and the text that goes with that."""
    import pytest

    reports: list[Any] = []

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            reports.append(report)

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        options = [f"--basetemp={folder}/test", "--tb=short", "--runxfail", "-p", "no:cacheprovider"]
        options += ["--no-header", "-W", "ignore::pytest.PytestAssertRewriteWarning"]  # the server imported first
        status = pytest.main([f"{root}/{test}", *options], [Recorder()])
    if status != pytest.ExitCode.OK:
        return "failed", output.getvalue()
    skips = [report.longrepr[-1] for report in reports if report.skipped]
    return ("skipped", skips[0]) if skips else ("passed", reports[-1].capstdout)
