"""Charts of the races, as SVG."""

import math
from typing import Any

_LABELS, _BARS, _ROW = 270, 330, 28


def draw(results: dict[str, Any]) -> str:
    rows = {name: row for name, row in results["contenders"].items() if "error" not in row}
    scale = _BARS / max(max(row["each_round"]) for row in rows.values())
    shapes = ['<text x="10" y="22" font-weight="bold">Tokens/s: the median, and the range of the rounds</text>']
    for index, (name, row) in enumerate(sorted(rows.items(), key=lambda item: item[1]["tokens_per_second"])):
        y, speed = 50 + index * _ROW, row["tokens_per_second"]
        low, high = (_LABELS + scale * pick(row["each_round"]) for pick in (min, max))
        colour = "#a9b1ba" if name.startswith("stock") else "#3b8ad9"
        shapes += [
            f'<text x="{_LABELS - 8}" y="{y + 4}" text-anchor="end">{name}</text>',
            f'<rect x="{_LABELS}" y="{y - 10}" width="{scale * speed:.0f}" height="20" fill="{colour}"/>',
            f'<path d="M{low:.0f} {y - 4}v8m0 -4H{high:.0f}m0 -4v8" stroke="black" fill="none"/>',
            f'<text x="{high + 8:.0f}" y="{y + 4}">{speed:.0f} ({row["speedup"]:.2f}x)</text>',
        ]
    return _svg(_LABELS + _BARS + 100, 46 + len(rows) * _ROW, shapes)


def draw_curve(points: dict[str, tuple[float, float]], apart: str) -> str:
    """Speed against GB, on a logarithmic axis. The line leaves out the point `apart`."""
    least, most = (math.log(pick(size for size, _ in points.values())) for pick in (min, max))
    top = 1.1 * max(speed for _, speed in points.values())
    places = {
        name: (round(90 + 520 * (math.log(size) - least) / (most - least)), round(260 - 220 * speed / top))
        for name, (size, speed) in points.items()
    }
    line = " ".join(f"{x},{y}" for x, y in sorted(place for name, place in places.items() if name != apart))
    shapes = [
        '<text x="10" y="22" font-weight="bold">Speed over checkpointing\'s, against the activations\' peak</text>',
        '<path d="M40 40V260H680" stroke="black" fill="none"/><text x="26" y="264">0</text>',
        f'<polyline points="{line}" stroke="#3b8ad9" stroke-width="2" fill="none"/>',
    ]
    for name, (x, y) in places.items():
        (size, speed), label = points[name], "" if name.endswith("GB") else f"{name}, "
        shapes += [
            f'<circle cx="{x}" cy="{y}" r="5" fill="{"#a9b1ba" if name == apart else "#3b8ad9"}"/>',
            f'<text x="{x}" y="{y + (22 if label else -10)}" text-anchor="middle">{label}{speed:.2f}x</text>',
            f'<text x="{x}" y="{294 if name == apart else 278}" text-anchor="middle">{size:.2f} GB</text>',
        ]
    return _svg(700, 304, shapes)


def _svg(width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
