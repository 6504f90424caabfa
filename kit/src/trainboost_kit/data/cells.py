"""A workbook's cell as the spreadsheet shows it, but with all its digits, and with dates in ISO form."""

import datetime
import re
from decimal import Decimal
from typing import Any

# In a number format: text in quotes, an escaped character, a currency, what only colours or pads, and the rest.
_PIECES = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*]|\[[^]]*]|[_*].|(.)')
_DIGITS = "0#?"


def cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # #N/A and the like
        return ""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return _formatted(Decimal(f"{value:.15g}"), cell.number_format) if isinstance(value, int | float) else str(value)


def _formatted(number: Decimal, pattern: str | None) -> str:
    """Scientific and fractional formats, and conditions, give the plain number."""
    sections: list[list[tuple[str, str]]] = [[]]
    for *texts, code in _PIECES.findall(pattern or ""):
        if code == ";":
            sections.append([])
        else:
            sections[-1].append((code, "".join(texts) or code))
    has_own_sign = number < 0 and len(sections) > 1
    pieces = sections[1 if has_own_sign else 0]
    codes = "".join(code for code, _ in pieces)
    places = [at for at, (code, _) in enumerate(pieces) if code and code in _DIGITS]
    if not places or re.search(r"[Ee/]", codes) or re.search(r"\[[<>=]", pattern or "") or codes.endswith(","):
        return f"{number:f}"
    whole_codes, _, fraction_codes = codes.partition(".")
    whole, _, fraction = f"{(abs(number) * 100 ** codes.count('%')).normalize():f}".partition(".")
    whole = f"{int(whole):,}" if "," in whole_codes else whole.zfill(whole_codes.count("0"))
    if "." not in codes:
        whole = _with_separators(whole, pieces[places[0] : places[-1] + 1])
    fraction = fraction.ljust(fraction_codes.count("0"), "0")
    outside = pieces[: places[0]], pieces[places[-1] + 1 :]
    before, after = ("".join(text for code, text in each if code != ".") for each in outside)
    sign = "-" if number < 0 and not (has_own_sign and re.search(r"[-(]", before + after)) else ""
    return f"{sign}{before}{whole}{'.' if fraction else ''}{fraction}{after}".strip()


def _with_separators(digits: str, pieces: list[tuple[str, str]]) -> str:
    """Insert a format's literal separators, as in a telephone number. Digits fill their places from the right."""
    tail = ""
    for code, text in reversed(pieces):
        if code and code in _DIGITS:
            digits, tail = digits[:-1], digits[-1:] + tail
        elif code != "," and digits:
            tail = text + tail
    return digits + tail
