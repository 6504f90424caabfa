"""The flags that give a model tools. Reading them imports no torch."""

import argparse

TOOL_KEYS = ("tools", "environment", "tool_timeout")


def add_tool_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    add("--tools", nargs="+", metavar="FILE",
        help="functions that the model may call: the public ones of file.py, or file.py:function")  # fmt: skip
    add("--environment", metavar="FILE:CLASS",
        help="a class with `reset`, whose other public methods are tools that keep a state")  # fmt: skip
    add("--tool_timeout", type=float, metavar="SECONDS",
        help="stop a call after this long, and tell the model (default: 30)")  # fmt: skip
