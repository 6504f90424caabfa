"""A run's report, and the parts that all pages share. A page is one file, which loads nothing and runs nothing."""

import base64
import io
import json
import platform
import re
from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from importlib.metadata import distributions
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import yaml

from trainboost_cli.credentials import without_secrets
from trainboost_cli.report.charts import Series, line_chart
from trainboost_cli.terminal import printable
from trainboost_kit.data.fields import RowError
from trainboost_kit.data.picture_files import open_picture

SIGNATURE = "default-src 'none'; style-src 'unsafe-inline'"
"""The content security policy, by which a report is also told from other pages."""

_LIBRARIES = re.compile(r"trainboost.*|torch|transformers|trl|peft|accelerate|datasets|triton|bitsandbytes")
_DOCUMENT = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{body}
</html>
"""
_REPORT = """<p>{outcome}</p>
<dl>{figures}</dl>
<div class="charts">{charts}</div>
{episodes}
{sections}
<h2>Configuration</h2>
{chosen}
<details><summary>Every argument of the trainer</summary>{arguments}</details>
<h2>Versions</h2>
<table>{versions}</table>"""


class Point(NamedTuple):
    step: int
    loss: float
    tokens_per_second: float
    memory_gb: float
    peak_memory_gb: float


def document(title: str, body: str, style: str = "", has_pictures: bool = False) -> str:
    """`title` is text, `body` is HTML, and `style` is added to page.css."""
    return _DOCUMENT.format(
        policy=f"{SIGNATURE}; img-src data:" if has_pictures else SIGNATURE,
        title=as_html(title),
        style=(files("trainboost_cli.report") / "page.css").read_text() + style,
        body=body,
    )


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the head."""
    lines = ["".join(f"<th>{as_html(cell)}</th>" for cell in rows[0])]
    lines += ["".join(f"<td>{as_html(cell)}</td>" for cell in row) for row in rows[1:]]
    return f'<div style="overflow-x: auto"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def as_html(value: object) -> str:
    return escape(printable(value))


def render(
    title: str,
    outcome: str,
    points: Sequence[Point],
    held_out: Mapping[str, float],
    curves: Mapping[str, Mapping[str, Series]],
    sections: Mapping[str, str],
    chosen: Mapping[str, Any],
    arguments: Mapping[str, Any],
    picture: str | None = None,
    episodes: str = "",
) -> str:
    """`held_out` has the last figures by their names, and `curves` the lines of each chart by its title.

    `episodes` is HTML.
    """

    def line(field: str) -> list[tuple[float, float]]:
        return [(point.step, getattr(point, field)) for point in points]

    figures = {}
    if points:
        figures["Steps"], figures["Last loss"] = f"{points[-1].step:,}", f"{points[-1].loss:.3f}"
        figures |= {f"Held-out {name}": f"{value:.3f}" for name, value in held_out.items()}
        figures["Median speed"] = f"{median(point.tokens_per_second for point in points):,.0f} tokens/s"
        figures["Peak memory"] = f"{max(point.peak_memory_gb for point in points):.2f} GB"
    charts = (
        *(line_chart(name, lines, from_zero=False) for name, lines in curves.items()),
        line_chart("Speed, in real tokens/s", {"speed": line("tokens_per_second")}),
        line_chart("Memory, in GB", {"peak": line("peak_memory_gb"), "between steps": line("memory_gb")}),
    )
    body = _REPORT.format(
        outcome=as_html(outcome),
        figures="".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items()),
        charts="".join(charts),
        sections="".join(
            f"<h2>{name}</h2><pre>{as_html(text)}</pre>{_thumbnail(picture) if picture and name == 'Data' else ''}"
            for name, text in sections.items()
            if text
        ),
        episodes=episodes,
        chosen=_as_yaml(chosen),
        arguments=_as_yaml(arguments),
        versions=_versions(),
    )
    return document(title, body, has_pictures=bool(picture))


def _thumbnail(path: str) -> str:
    try:
        image = open_picture(Path(path)).convert("RGB")
    except RowError:  # the file has gone since; write the report without it
        return ""
    image.thumbnail((320, 320))
    image.save(file := io.BytesIO(), "JPEG")
    return f'<img alt="The first picture" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'


def _as_yaml(values: Mapping[str, Any]) -> str:
    plain = json.loads(json.dumps(without_secrets(values), default=str))
    return f'<pre class="yaml">{as_html(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, width=1000))}</pre>'


@cache  # it parses the metadata of every installed package
def _versions() -> str:
    installed = {each.name: each.version for each in distributions() if _LIBRARIES.fullmatch(each.name or "")}
    versions = [*sorted(installed.items()), ("Python", platform.python_version())]
    return "".join(f"<tr><th>{as_html(name)}</th><td>{as_html(version)}</td></tr>" for name, version in versions)
