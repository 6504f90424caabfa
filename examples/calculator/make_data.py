"""Writes the calculator tutorial's three files into a folder. The wordings are model-written."""

import json
import random
import sys
from pathlib import Path
from typing import Any

from tools import calculator
from transformers.utils import get_json_schema

# The supervised start has only bare sums, so it teaches how to call the tool, and not how to read a story.
SUMS = {
    "+": ["What is {a} plus {b}?", "Add {a} and {b}.", "Work out {a} + {b}."],
    "-": ["What is {a} minus {b}?", "Take {b} from {a}.", "Work out {a} - {b}."],
    "*": ["What is {a} times {b}?", "Multiply {a} by {b}.", "Work out {a} * {b}."],
    "/": ["What is {a} divided by {b}?", "Divide {a} by {b}.", "Work out {a} / {b}."],
}
# The last story of each kind is only in the held-out file.
STORIES = {
    "+": [
        "A shop has {a} {things} and buys {b} more. How many does it have now?",
        "One truck carries {a} {things} and another carries {b}. How many are there altogether?",
        "A factory made {a} {things} in May and {b} in June. How many did it make in both months?",
        "A club owns {a} {things} and is given {b} more. How many does it own now?",
    ],
    "-": [
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Of {a} {things}, {b} are lost. How many remain?",
        "A factory made {a} {things} and threw {b} away. How many did it keep?",
        "A club owns {a} {things} and gives {b} away. How many are left?",
    ],
    "*": [
        "A shop has {a} boxes with {b} {things} in each. How many {things} does it have?",
        "Each of {a} trucks carries {b} {things}. How many {things} are there in all?",
        "A factory makes {a} {things} a day for {b} days. How many does it make?",
        "A club has {a} members, and each owns {b} {things}. How many {things} do they own?",
    ],
    "/": [
        "A shop packs {a} {things} equally into {b} boxes. How many go in each box?",
        "{a} {things} are split evenly among {b} trucks. How many does each truck carry?",
        "A factory made {a} {things} in {b} days. How many did it make per day?",
        "A club shares {a} {things} equally among {b} members. How many does each get?",
    ],
}
THINGS = ["apples", "books", "candles", "cups", "lamps", "nails", "pens", "stamps", "tiles", "toys"]


def problem(wordings: dict[str, list[str]], part: slice = slice(None)) -> tuple[str, str]:
    """A question, and the expression that answers it."""
    sign, a, b = random.choice([*wordings]), random.randint(100, 999), random.randint(12, 99)
    a *= b if sign == "/" else 1
    return random.choice(wordings[sign][part]).format(a=a, b=b, things=random.choice(THINGS)), f"{a} {sign} {b}"


def conversation(question: str, expression: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": calculator(expression)},
        {"role": "assistant", "content": f"It is {calculator(expression)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def exercise(question: str, expression: str) -> dict[str, Any]:
    return {"question": question, "answer": calculator(expression)}


if __name__ == "__main__":
    random.seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {
        "start": [conversation(*problem(SUMS)) for _ in range(240)],
        "train": [exercise(*problem(STORIES, slice(-1))) for _ in range(640)],
        "held-out": [exercise(*problem(STORIES, slice(-1, None))) for _ in range(200)],
    }.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
