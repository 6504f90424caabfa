"""The chart of the long-context race, as SVG."""

import math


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
