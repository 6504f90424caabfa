"""The report, in Markdown."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trainboost_devtools.gpu_check.plan import ARMS, JOBS, MICROBATCHES, SHORT_ROWS, Check, step_name
from trainboost_devtools.gpu_check.results import Result

# On the same weights and batch, rounding to bfloat16 moves these by much less.
_AGREEMENT = {"loss": 0.005, "gradient_norm": 0.1}
_STEP_COLUMNS = {
    "Real tokens/s": "{tokens_per_second:,.0f}",
    "Step ms": "{step_ms:.1f}",
    "Host ms": "{host_ms:.1f}",
    "GPU ms": "{gpu_ms:.1f}",
    "Peak GiB": "{peak_gib:.1f}",
    "Reserved GiB": "{reserved_gib:.1f}",
    "First loss": "{loss:.4f}",
    "Gradient norm": "{gradient_norm:.4g}",
    "Batch": "{batch}",
}


def compared(results: Mapping[str, Result]) -> dict[str, Result]:
    """An arm whose first step disagrees with stock's does other work: a failure if it is ours, and else a note."""
    judged = dict(results)
    for job in JOBS:
        timed = _timed(job, results)
        baseline = next((arm for arm in timed if not arm.startswith("ours")), None)
        for arm, result in timed.items() if baseline else ():
            theirs = timed[str(baseline)].figures
            for figure, bound in _AGREEMENT.items():
                if not abs(result.figures[figure] - theirs[figure]) <= bound * theirs[figure]:
                    text = f"its first {figure.replace('_', ' ')} differs from {baseline}'s; {result.text}"
                    judged[step_name(job, arm)] = replace(
                        result, status="FAILED" if "ours" in arm else "note", text=text
                    )
    return judged


def markdown(machine: str, rows: int, length: int, checks: Sequence[Check], results: Mapping[str, Result]) -> str:
    parts = [machine]
    if steps := [row for job in JOBS for row in _step_rows(job, results)]:
        parts.append(
            f"Training steps in bfloat16 on {rows} rows of uneven length, {length} tokens on average, with LoRA of "
            "rank 16 and no checkpointing. Compiled arms compile each decoder layer, and stock's loss. A short-row "
            f"step is {MICROBATCHES} microbatches of {SHORT_ROWS} rows, a quarter as long, under transformers' Trainer."
        )
        parts.append(_table(["Job", "Arm", "Ours is", *_STEP_COLUMNS], steps))
    # Timed steps are in the table above, and the ops that pass are only counted.
    listed = [
        each.name for each in checks if each.group in ("models", "timings") or results[each.name].status != "passed"
    ]
    if listed:
        parts.append(_table(["Check", "Result"], [[name, str(results[name])] for name in listed]))
    counts = Counter(result.status for result in results.values())
    parts.append(
        f"{counts['passed']} checks held, {counts['FAILED']} did not, {counts['NOT RUN']} not run; "
        f"notes on peers: {counts['note']}"
    )
    return "\n\n".join(parts) + "\n"


def _timed(job: str, results: Mapping[str, Result]) -> dict[str, Result]:
    return {arm: result for arm in ARMS if (result := results.get(step_name(job, arm))) and result.figures}


def _step_rows(job: str, results: Mapping[str, Result]) -> Iterator[list[str]]:
    timed = _timed(job, results)
    for arm, result in timed.items():
        ratio = ""
        if "ours" in timed and arm != "ours":
            ratio = f"{timed['ours'].figures['tokens_per_second'] / result.figures['tokens_per_second']:.2f}x"
        label = arm if result.status == "passed" else f"{arm} ({result.status})"
        yield [job, label, ratio, *(_cell(form, result) for form in _STEP_COLUMNS.values())]


def _cell(form: str, result: Result) -> str:
    try:
        return form.format_map(result.figures)
    except KeyError:
        return ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in row) + " |" for row in lines
    )
