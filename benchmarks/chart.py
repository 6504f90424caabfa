"""A bar chart of one race, as SVG."""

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
    size = f'width="{_LABELS + _BARS + 100}" height="{46 + len(rows) * _ROW}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
