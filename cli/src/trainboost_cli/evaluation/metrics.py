"""The metrics: which ones a model and its rows allow, which suit them, and how a written answer is judged."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice

from trainboost import ConfigurationError
from trainboost.errors import suggest
from trainboost_cli.evaluation.rows import Row, Rows
from trainboost_cli.methods.reward_functions import BUILT_IN
from trainboost_cli.methods.toolbox import Toolbox
from trainboost_kit.data.tasks import Task

ENVIRONMENT_REWARD = "get_reward"
LANGUAGE_MODEL, CLASSIFIER, REWARD_MODEL = "language model", "classifier", "reward model"
OWN = {
    LANGUAGE_MODEL: ("loss", "exact", "number", "choice", "preference", "margin", "reward", ENVIRONMENT_REWARD),
    CLASSIFIER: ("accuracy", "f1", "loss"),
    REWARD_MODEL: ("preference", "margin"),
}
"""For each kind of model, its metrics. On pairs, `accuracy` is another name for `preference`."""
TASKS: dict[str, tuple[Task, ...]] = {
    LANGUAGE_MODEL: ("answers", "pairs", "verdicts", "prompts"),
    CLASSIFIER: ("classes",),
    REWARD_MODEL: ("pairs",),
}
"""The ways in which its rows may be read, in the order in which they are tried."""
PAIRWISE = ("preference", "accuracy", "margin")
SHARES = ("exact", "number", "choice", "preference", "accuracy", "f1")
"""Those that lie from 0 to 1."""

_NEEDS = {
    "loss": "an answer or a text. Name the columns with --prompt_column and --completion_column",
    "exact": "a prompt and an answer. Name them with --prompt_column and --completion_column",
    "number": "a prompt, and an answer with a number in it. Name them with --prompt_column and --completion_column",
    "choice": "a prompt and its options. Name them with --prompt_column and --choices_column",
    **dict.fromkeys(PAIRWISE, "a better and a worse answer. Name them with --chosen_column and --rejected_column"),
}
_PLAIN_SPELLINGS = (
    (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3})", ","),  # between thousands
    (r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}", r"\1/\2"),
    (r"(?<=[a-zA-Z}])\^\{?-?\d\b\}?", ""),  # a unit's power, as in cm^2
    (r"(?<=-)\\?[$€£]", ""),
)
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A dash after a digit, a letter or a bracket subtracts, or joins words.
_NUMBER = re.compile(rf"((?:(?<![\w)\]])-)?{_DIGITS}(?:e[-+]?\d{{1,3}}\b)?)(?:/({_DIGITS}))?")
_SHORT_ANSWER = 5  # words


def kind_of(scores: int) -> str:
    """By the number of scores that the model gives a whole text."""
    return (LANGUAGE_MODEL, REWARD_MODEL, CLASSIFIER)[min(scores, 2)]


def is_higher_better(metric: str) -> bool:
    return metric != "loss"


def is_function(metric: str) -> bool:
    return metric in BUILT_IN or "." in metric


def is_written(metric: str) -> bool:
    """Whether it judges an answer that the model writes."""
    return metric in ("exact", "number", "reward", ENVIRONMENT_REWARD) or is_function(metric)


def has_own_reward(toolbox: Toolbox | None) -> bool:
    return bool(toolbox and hasattr(toolbox.environment, ENVIRONMENT_REWARD))


def last_number(text: str) -> Decimal | None:
    for pattern, plain in _PLAIN_SPELLINGS:
        text = re.sub(pattern, plain, text)
    if not (found := _NUMBER.findall(text)):
        return None
    number, divisor = (Decimal(each.replace(",", "") or 0) for each in found[-1])
    return number / divisor if divisor else number


def judge(metric: str, answer: str, reference: str) -> float:
    """For `exact` and `number`. Only what follows a model's reasoning counts."""
    answer, reference = (each.rpartition("</think>")[2].strip() for each in (answer, reference))
    if metric == "exact":
        return float(answer == reference)
    return float((number := last_number(answer)) is not None and number == last_number(reference))


def applies(metric: str, row: Row) -> bool:
    """Whether the row has what a language model or a reward model needs for this metric."""
    example, reference = row.example, row.reference
    if metric in PAIRWISE:
        return "rejected" in example
    if metric == "loss":
        return any(example.get(name) for name in ("completion", "messages", "text", "input_ids"))
    if metric == "choice":
        return bool(row.options)
    if metric == "exact":
        return "prompt" in example and reference is not None
    if metric == "number":
        return "prompt" in example and last_number(reference or "") is not None
    return "prompt" in example


def check_names(metrics: Sequence[str], kind: str) -> None:
    known = [*OWN[kind], "accuracy", *(BUILT_IN if kind == LANGUAGE_MODEL else ())]
    for metric in metrics:
        if metric not in known and not (kind == LANGUAGE_MODEL and is_function(metric)):
            function = " Or name a reward, as file.py:function." if kind == LANGUAGE_MODEL else ""
            raise ConfigurationError(f"A {kind} has no metric '{metric}'. {suggest(metric, known)}{function}")


def check_rows(metrics: Sequence[str], kind: str, rows: Rows) -> None:
    for metric in metrics:
        if kind != CLASSIFIER and not any(applies(metric, row) for row in rows):
            needs = _NEEDS.get(metric, "a prompt. Name its column with --prompt_column")
            raise ConfigurationError(f"For {metric}, a row of {rows.name} needs {needs}, or choose another --metric.")


def pick(kind: str, rows: Rows, has_tools: bool = False) -> tuple[list[str], str]:
    """The metrics that suit the first rows, and why."""
    sample = list(islice(rows, 200))
    if kind == CLASSIFIER:
        return ["accuracy", "f1"], "the model is a classifier"
    if has_tools:  # only a written answer can call them
        is_numeric = sum(_ends_in_number(row.reference or "") for row in sample) >= 0.9 * len(sample)
        return ["number" if is_numeric else "exact"], "with tools, the final answer counts"
    if applies("preference", sample[0]):
        return ["preference", "margin"], "each row has a better and a worse answer"
    if applies("choice", sample[0]):
        return ["choice"], "each row has options"
    if not (answers := [row.reference or "" for row in sample if applies("exact", row)]):
        return ["loss"], "the rows have no answers to compare with"
    if sum(map(_ends_in_number, answers)) >= 0.9 * len(answers):
        return ["loss", "number"], "the answers end in a number"
    if sum(len(each.split()) <= _SHORT_ANSWER for each in answers) >= 0.9 * len(answers):
        return ["loss", "exact"], "the answers are short"
    return ["loss"], "the answers are free text. To read the models' own, add --metric loss exact"


def _ends_in_number(answer: str) -> bool:
    """Its last line is short, and its last word is one number: no code such as B2, and no date or time."""
    words = answer.strip().rpartition("\n")[2].split()
    return 0 < len(words) <= _SHORT_ANSWER and bool(re.fullmatch(rf"(\W*boxed)?\W*{_NUMBER.pattern}\W*", words[-1]))
