"""Time and memory of reading very wide rows and very long cells, each beside a file a tenth of its size.

    python benchmarks/data_limits.py

Run it on an idle machine.
"""

import csv
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openpyxl

from trainboost_kit.data.examples import Reader

# Suffix, rows, columns, and characters in the answer
_SHAPES = [
    *((suffix, 200, columns, 4) for suffix in ("csv", "jsonl") for columns in (1638, 16384)),
    *(("xlsx", 20, columns, 4) for columns in (1638, 16384)),
    *((suffix, 20, 2, size) for suffix in ("csv", "jsonl") for size in (800_000, 8_000_000)),
    *(("xlsx", 2000, 2, size) for size in (3200, 32000)),
]


def write(path: Path, rows: int, columns: int, size: int) -> None:
    names = ["question", "answer", *(f"c{at}" for at in range(columns - 2))]
    table = ([f"q{row}", f"{row}{'word' * (size // 4)}", *range(columns - 2)] for row in range(rows))
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in (names, *table):
            sheet.append(row)
        book.save(path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows((names, *table))
        else:
            file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in table)


def read(path: Path) -> tuple[int, float, int]:
    """Rows, seconds and peak MiB."""
    start = time.perf_counter()
    rows = sum(1 for _ in Reader().read_file(path))
    return rows, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that each peak is one file's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def main() -> None:
    print("| Format | Rows read | Columns | Longest cell | Seconds | Peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix, rows, columns, size in _SHAPES:
            path = Path(folder, f"rows.{suffix}")
            _in_own_process(write, path, rows, columns, size)
            count, seconds, peak = _in_own_process(read, path)
            print(f"| {suffix} | {count} | {columns} | {size} | {seconds:.2f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
