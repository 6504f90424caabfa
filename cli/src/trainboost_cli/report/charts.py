"""Line charts as inline SVG, with no script."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

Series = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 240, 52, 14, 10, 40
_MAX_POINTS = 200
_COLOURS = 6  # in page.css


def line_chart(
    title: str,
    lines: Mapping[str, Series],
    from_zero: bool = True,
    axis: str = "step",
    groups: Mapping[str, str] | None = None,
) -> str:
    """A line's place in `lines` gives it its colour. Those with one name in `groups` share a colour and a key."""
    drawn = {name: _thinned([each for each in line if math.isfinite(each[1])]) for name, line in lines.items()}
    points = [point for line in drawn.values() for point in line]
    if not points:
        return f"<figure><figcaption>{escape(title)}</figcaption><p>No step was taken.</p></figure>"
    steps, values = zip(*points, strict=True)
    across, up = _ticks(0, max(steps), least=1), _ticks(0 if from_zero else min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + step / across[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (up[-1] - value) / (up[-1] - up[0]) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>' for value in up]
    parts += [f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{value:,.6g}</text>' for value in up]
    parts += [f'<text x="{x(step)}" y="{_HEIGHT - _BOTTOM + 18}">{step:,.0f}</text>' for step in across]
    parts.append(f'<text x="{x(across[-1] / 2)}" y="{_HEIGHT - 4}">{axis}</text>')
    groups, keys = groups or {name: name for name in lines}, dict[str, None]()
    for name, line in drawn.items():
        path = " ".join(f"{x(step)},{y(value)}" for step, value in line)
        dots = "".join(
            f'<circle cx="{x(step)}" cy="{y(value)}" r="4"><title>{escape(name)}, {axis} {step:,.0f}: {value:,.4g}'
            "</title></circle>"
            for step, value in line
        )
        style = f"line{[*dict.fromkeys(groups.values())].index(groups[name]) % _COLOURS}"
        parts.append(f'<g class="{style}{" sparse" if len(line) < 9 else ""}"><polyline points="{path}"/>{dots}</g>')
        if line:
            keys[f'<span><i class="{style}"></i>{escape(groups[name])}</span>'] = None
    return (
        f"<figure><figcaption>{escape(title)}{''.join(keys) * (len(keys) > 1)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _thinned(line: Series) -> Series:
    """A long run shows the means of neighbouring steps."""
    size = -(-len(line) // _MAX_POINTS) or 1
    groups = (line[start : start + size] for start in range(0, len(line), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers from `low` or below to `high` or above."""
    rough = max((high - low) / 5, least) or abs(high) / 5 or 1
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
