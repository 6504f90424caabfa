"""Text from a data file or a model may hold codes that a terminal would obey."""

import re

# Control characters but tab and newline, and those that reorder what is shown.
_COMMANDS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _COMMANDS.sub(lambda found: ascii(found[0])[1:-1], str(text))
