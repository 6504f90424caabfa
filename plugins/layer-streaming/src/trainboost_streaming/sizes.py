"""Amounts of memory, as people write them."""

import re

MIB = 1 << 20

_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    if found is None or found[2] not in _UNITS or float(found[1]) == 0:
        raise ValueError(f"'{text}' is not a size. Give a positive number and a unit, such as 600MiB or 4GB, or auto")
    return int(float(found[1]) * _UNITS[found[2]])


def format_size(size: int) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    return f"{-(-size // MIB)}MiB"
