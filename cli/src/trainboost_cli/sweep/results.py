"""What a sweep ends with: a table in the terminal, and a page with that table and a chart."""

from collections.abc import Mapping
from shlex import quote
from typing import Any

from trainboost import TrainboostError
from trainboost_cli.report.charts import line_chart
from trainboost_cli.report.page import as_html, document, table
from trainboost_cli.sweep.jobs import Jobs
from trainboost_cli.sweep.pruning import Ranking
from trainboost_cli.sweep.record import BEST, CONFIG, PAGE, Record, Trial
from trainboost_cli.terminal import printable, say
from trainboost_kit.host.files import write_atomic

_NAMED_LINES, _OFF_THE_CHART = 5, 3
_STYLE = "table { white-space: nowrap; } figure { max-width: 40rem; margin-top: 2rem; }"
_LOOKS_NOTE = "A figure in brackets is from partway, on at most {} held-out rows."


def describe(trial: Trial) -> str:
    scores = trial.scores or (trial.looks[-1] if trial.looks else {})
    outcome = trial.error or ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
    return f"Trial {trial.number} ({_settings(trial.settings)}) {_state(trial)}: {outcome}"


def show(record: Record, ranking: Ranking, jobs: Jobs) -> None:
    finished, folder = ranking.finished(record.trials), record.folder
    if not finished:
        raise TrainboostError(f"Every trial failed. The first: {record.trials[0].error}")
    best, metrics = finished[0], list(finished[0].scores)
    rows = [["trial", *best.settings, *metrics, "outcome", "time"]]
    others = ranking.by_promise([each for each in record.trials if each.state in ("stopped", "waiting")])
    ranked = [*finished, *others, *(each for each in record.trials if each not in finished + others)]
    for trial in ranked:
        scores, form = (trial.looks[-1], "({:.4f})") if trial in others else (trial.scores, "{:.4f}")
        figures = [form.format(scores[name]) if scores else "-" for name in metrics]
        state = "best" if trial is best else _state(trial)
        rows.append(
            [str(trial.number), *map(_value, trial.settings.values()), *figures, state, f"{trial.seconds:,.0f} s"]
        )
    before = f", from {record.before[ranking.metric]:.4f} before training" if record.before else ""
    score = f"a held-out {ranking.metric} of {best.scores[ranking.metric]:.4f}{before}"
    verdict = f"Best: {_settings(best.settings)}, with {score}."
    notes = [_LOOKS_NOTE.format(jobs.look_rows)] * bool(others)
    notes += [f"Trial {each.number} failed: {each.error}" for each in record.trials if each.error]
    if any(each.state == "waiting" for each in record.trials):
        notes.append("The time was up before every trial was decided. Run the sweep again to go on.")
    if record.before and ranking.cost(best.scores)[0] >= ranking.cost(record.before)[0]:
        notes.append("No trial did better than the model before training.")
    _write_page(record, _chart(ranked, ranking.metric), rows, [verdict, *notes], jobs.config(best.settings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("\n".join(["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *notes, "", verdict]))
    say(f"Report: {folder / PAGE}\nThe best run is in {folder / BEST}.")
    command = jobs.values(best.settings)["method"].replace("sft", "train")
    say(f"Repeat it: trainboost {command} --config {quote(str(folder / BEST / CONFIG))} --output NEW_FOLDER")


def _chart(ranked: list[Trial], metric: str) -> str:
    curves, groups = {}, {}
    for place, trial in enumerate(ranked):
        end = [(1.0, trial.last_look or trial.scores)] * bool(trial.scores)
        name = printable(f"trial {trial.number} ({_settings(trial.settings)})")
        points = [*zip(trial.progress, trial.looks, strict=True), *end]
        curves[name] = [(100 * share, scores[metric]) for share, scores in points]
        groups[name] = f"trial {trial.number}" if place < _NAMED_LINES else "others"
    if metric == "loss":  # one that has blown up would flatten the rest
        most = _OFF_THE_CHART * max(value for _, value in next(iter(curves.values())))
        curves = {name: [point for point in line if point[1] <= abs(most)] for name, line in curves.items()}
    title = f"Held-out {metric}{', on some of the rows' * bool(ranked[0].looks)}"
    return line_chart(title, curves, from_zero=False, axis="% of the run", groups=groups)


def _write_page(record: Record, chart: str, rows: list[list[str]], lines: list[str], config: str) -> None:
    body = (
        f"<p>{'<br>'.join(map(as_html, lines))}</p>{table(rows)}{chart}"
        f'<h2>The best run\'s config file</h2><pre class="yaml">{as_html(config)}</pre>'
    )
    write_atomic(record.folder / PAGE, document(f"Sweep: {record.folder.resolve().name}", body, _STYLE))


def _state(trial: Trial) -> str:
    if trial.state in ("finished", "failed"):
        return trial.state
    verb = "stopped" if trial.state == "stopped" else "paused"
    return f"{verb} at {trial.progress[-1]:.0%}" if trial.progress else "waiting"


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_value(value)}" for name, value in settings.items())


def _value(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_value, value))
    return printable(str(value).lower() if isinstance(value, bool) else value)
