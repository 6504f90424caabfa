"""An evaluation's page: the scores, and the answers side by side. It loads nothing and runs nothing."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from trainboost_cli.evaluation.metrics import SHARES
from trainboost_cli.evaluation.rows import Row, Rows
from trainboost_cli.evaluation.scores import show
from trainboost_cli.report.episodes import episode_html
from trainboost_cli.report.page import document, table
from trainboost_cli.terminal import printable
from trainboost_kit.data.fields import Example
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.data.turns import Turns

_ROWS, _CHARACTERS = 200, 2000
_FLAGS = {
    "is_cut": "hit the length limit",
    "is_out_of_turns": "ran out of turns",
    "is_in_training_data": "in its training data",
}
_STYLE = """
h3 { margin: 2rem 0 .5rem; padding-top: 1rem; border-top: 1px solid var(--rule); font-size: 1rem; }
.sides { display: grid; gap: .75rem; grid-template-columns: repeat(auto-fit, minmax(14rem, 1fr)); margin: 1em 0; }
.sides figure { display: grid; grid-template-rows: subgrid; grid-row: span 2; gap: .25rem; overflow-wrap: anywhere; }
.sides span { margin: 0 .75rem 0 0; }
.right { color: #1d8a5b; font-weight: 600; }
.wrong { color: #c93a6c; font-weight: 600; }
"""
_BODY = """{table}
{verdicts}
<h2>Notes</h2>
<ul>{notes}</ul>
<h2>Answers</h2>
<p>{order}</p>
{rows}
"""

RowResults = tuple[Row, Mapping[str, Example]]


class Summary(NamedTuple):
    table: Sequence[Sequence[str]]
    verdicts: Mapping[str, Sequence[str]]
    notes: Sequence[str]


def render(rows: Rows, summary: Summary, metrics: Sequence[str], results: Iterable[RowResults]) -> str:
    def rank(found: RowResults) -> tuple[float, ...]:
        """Where the scores differ, then the answers, then the losses. A model alone has its worst rows first."""
        results = found[1].values()
        scores = {metric: [each.get(metric) or 0 for each in results] for metric in metrics}
        if len(results) == 1:
            own = {metric: value for metric, (value,) in scores.items()}
            loss = own.pop("loss", 0)
            return *own.values(), -loss
        gaps = {metric: min(values) - max(values) for metric, values in scores.items()}
        loss, answers = gaps.pop("loss", 0), len({each.get("answer") for each in results})
        return sum(gaps[each] for each in gaps if each in SHARES), -answers, sum(gaps.values()), loss

    shown, has_several = heapq.nsmallest(_ROWS, results, rank), len(summary.table) > 2
    order = "Rows on which the models differ come first." if has_several else "The worst rows come first."
    if len(shown) < len(rows):
        order += f" These are {len(shown)} of {len(rows):,}, and answers.jsonl has them all."
    body = _BODY.format(
        table=table(summary.table),
        verdicts="".join(
            f"<h2>{_text(title)}</h2><ul>{_each('li', each)}</ul>" for title, each in summary.verdicts.items()
        ),
        notes=_each("li", summary.notes),
        order=order,
        rows="\n".join(_row(row, found, metrics) for row, found in shown),
    )
    return document(f"{len(rows):,} rows of {rows.name}", body, _STYLE)


def _row(row: Row, results: Mapping[str, Example], metrics: Sequence[str]) -> str:
    asked = [text_of(row.example.get(name)) for name in ("prompt", "text", "text_pair")]
    asked += [f"- {each}" for each in row.options]
    sides = [_side(name, _marks(each, metrics), _written(each)) for name, each in results.items()]
    sides += [_side("Reference", "", row.reference)] if row.reference else []
    question = "\n".join(filter(None, asked)) or row.place
    return f'<h3>Row {row.number}</h3><pre>{_text(question)}</pre><div class="sides">{"".join(sides)}</div>'


def _written(result: Example) -> Turns | None:
    """An environment may set each model another task."""
    task = [{"role": "user", "content": result["task"]}] if "task" in result else []
    return task + result["episode"] if "episode" in result else result.get("answer")


def _side(title: str, marks: str, text: Turns | None) -> str:
    body = f"<pre>\n{_text(text)}</pre>" if isinstance(text, str) else ""  # a parser drops the first line break
    body = episode_html(text) if isinstance(text, list) else body
    return f"<figure><figcaption>{_text(title)}<br>{marks}</figcaption>{body}</figure>"


def _marks(result: Example, metrics: Sequence[str]) -> str:
    marks = []
    for metric in (each for each in metrics if result.get(each) is not None):
        if metric in SHARES:
            style = word = "right" if result[metric] else "wrong"
        else:
            style, word = "", show(metric, result[metric])
        marks.append(f'<span class="{style}">{_text(metric)}: {word}</span>')
    return "".join(marks) + _each("span", (text for name, text in _FLAGS.items() if result.get(name)))


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(each)}</{tag}>" for each in texts)


def _text(text: str) -> str:
    """A long text keeps both ends, since an answer's result comes last."""
    half = _CHARACTERS // 2
    text = printable(text)
    return escape(text if len(text) <= _CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}")
