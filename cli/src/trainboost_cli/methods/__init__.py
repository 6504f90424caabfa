"""One module for each training method. This one imports none of them until it is asked to."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainboost_cli.methods.method import Method

DEFAULT = "sft"
SUMMARIES = {
    "sft": "fine-tune a model on texts, conversations, or questions and answers",
    "dpo": "teach a model to prefer each chosen answer to the rejected one",
    "kto": "teach a model from answers that are labelled good or bad",
    "reward": "train a reward model on pairs of a chosen and a rejected answer",
    "grpo": "reinforce the completions that score best within their group",
    "rloo": "reinforce each completion against the mean reward of the others",
    "distillation": "teach a model a teacher's probabilities, on its own completions",
    "classify": "train a classifier on a text and a label column",
}


def load_method(name: str) -> "Method":
    return resolve_name(f"{__name__}.{name}:METHOD")
