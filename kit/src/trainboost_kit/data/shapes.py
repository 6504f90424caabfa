"""Recognises a data set's "shape" (which columns play which part), and converts each row to one of TRL's formats."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainboost_kit.data.fields import BlankCell, Example, RowError, as_text, canonical, is_blank, parse_json
from trainboost_kit.data.messages import read_history, read_messages, read_tools
from trainboost_kit.data.reasoning import with_reasoning
from trainboost_kit.data.tokens import MASK_COLUMNS, TOKEN_COLUMNS, read_tokens

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "prompt", "query", "input")
ANSWERS = ("output", "answer", "response", "completion")
CHOSEN = (
    *("chosen", "chosen_response", "response_chosen", "chosen_answer"),
    *("preferred", "accepted", "response_j", "preferred_output"),
)
REJECTED = (
    *("rejected", "rejected_response", "response_rejected", "rejected_answer"),
    *("dispreferred", "response_k", "non_preferred_output", "rejected_messages"),
)
_FLAGS = "--prompt_column and --completion_column, --messages_column or --dataset_text_field"
_NAME_THEM = f"Name the columns with {_FLAGS}."

_PAIRS = "a preferred and a rejected answer. `trainboost dpo` and `trainboost reward` train on those"
_VERDICTS = "good and bad answers, and bad ones would be trained as good. `trainboost kto` trains on those"
_CLASSES = "class labels. `trainboost classify` trains on those"
_IMAGES = "images. They need a model that takes them, and a method other than reward or classify"
MEDIA = {
    **dict.fromkeys(("image", "images", "image_path", "image_url", "img"), _IMAGES),
    **dict.fromkeys(("audio", "audios", "video", "videos"), "sound or video, which can't be trained"),
}
OTHER_METHODS = {
    **dict.fromkeys((*CHOSEN[:4], *REJECTED), _PAIRS),
    **dict.fromkeys(("label", "labels", "kto_tag", "label_text", "class"), _VERDICTS),
    **MEDIA,
}
"""Columns that show that a data set is not for supervised tuning on text, with what they hold."""


@dataclass(frozen=True)
class Columns:
    """The columns that the user named."""

    prompt: tuple[str, ...] = ()
    completion: str | None = None
    messages: str | None = None
    text: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    text_pair: str | None = None


@dataclass(frozen=True)
class Shape:
    """How rows are read for supervised tuning. Other methods subclass it, and override `uses` and `read`."""

    kind: str
    """For the summary. Here: tokens, messages, prompt and completion, question and answer, or text."""
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    """Columns that are appended to the question, where a row has them."""
    as_chat: bool = True
    """Whether a question and its answer become a conversation, or stay plain text."""
    vocabulary: int | None = None
    """The number of tokens that the model has."""
    spellings: tuple[str, ...] = ()
    """The columns as the file names them."""
    reasoning: tuple[str, ...] = ()
    """The columns that hold the answer's reasoning."""

    def uses(self, name: str) -> bool:
        chat = ("tools", "functions", "chat_template_kwargs")
        extras = {
            "tokens": (*TOKEN_COLUMNS, *MASK_COLUMNS),
            "text": (),
            "messages": ("system", *chat),
            "prompt and completion": chat,
        }.get(self.kind, ("system", "history", *chat))
        return canonical(name) in (*self.needed, *self.optional, *self.reasoning, *extras)

    def passes_on(self, name: str) -> bool:
        """Whether the column is passed on unchanged, as to reward functions."""
        return False

    def convert(self, row: Mapping[str, Any]) -> Example | None:
        """`row` has canonical names. An empty one gives None."""
        blank = [name for name in self.needed if is_blank(row.get(name))]
        if blank and all(is_blank(value) for value in row.values()):
            return None
        for name in blank:
            raise BlankCell(f"'{name}'")
        return self.read(row)

    def read(self, row: Mapping[str, Any]) -> Example:
        if self.kind == "tokens":
            return read_tokens(row, self.vocabulary)
        if self.kind == "text":
            return {"text": read_text(row, self.needed[0])}
        example = self._conversation(row) if self.kind == "messages" else self._pair(row)
        if reasoning := {name: row[name] for name in self.reasoning if name in row}:
            example = with_reasoning(example, reasoning, self.as_chat)
        opening = next(iter(example.values()))
        if isinstance(opening, list):
            if not is_blank(row.get("system")) and self.uses("system") and opening[0]["role"] != "system":
                opening.insert(0, {"role": "system", "content": read_text(row, "system")})
            example["tools"] = read_tools(row.get("tools") or row.get("functions"))
            example["chat_template_kwargs"] = parse_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        return example

    def _conversation(self, row: Mapping[str, Any]) -> Example:
        (name,) = self.needed
        return {"messages": read_messages(parse_json(row[name], name), name)}

    def _pair(self, row: Mapping[str, Any]) -> Example:
        question, answer = self.needed
        asked = [question, *(name for name in self.optional if not is_blank(row.get(name)))]
        is_turns = [isinstance(row[name], list) for name in self.needed]
        prompt = row[question] if is_turns[0] else "\n\n".join(read_text(row, name) for name in asked)
        completion = row[answer] if is_turns[1] else read_text(row, answer)
        if not any(is_turns) and self.kind == "prompt and completion":
            return {"prompt": prompt, "completion": completion}
        is_history = self.uses("history") and "history" not in (*self.needed, *self.optional)
        history = read_history(row.get("history")) if is_history else []
        if not any(is_turns) and not self.as_chat:
            system = None if is_blank(row.get("system")) else read_text(row, "system")
            lines = [*(each["content"] for each in history), prompt]
            return {"prompt": as_lines(lines, system), "completion": completion}
        prompt = prompt if is_turns[0] else [{"role": "user", "content": prompt}]
        completion = completion if is_turns[1] else [{"role": "assistant", "content": completion}]
        return {"prompt": history + read_messages(prompt, question), "completion": read_messages(completion, answer)}


def as_lines(turns: Iterable[str], system: str | None) -> str:
    """The prompt of a model with no chat template. The answer follows on the next line."""
    return (f"{system}\n\n" if system else "") + "".join(f"{turn}\n" for turn in turns)


def refuse_other_methods(names: Iterable[str], shape: Shape | None) -> None:
    """Raise if one of these columns shows that the data is for another training method."""
    for name in names:
        if (holds := OTHER_METHODS.get(canonical(name))) and not (shape and shape.uses(name)):
            if holds == _VERDICTS and (shape is None or shape.kind in ("text", "tokens")):
                holds = _CLASSES
            flags = _FLAGS if type(shape) in (Shape, type(None)) else "their flags"
            raise RowError(
                f"has a column '{name}', which shows {holds}. "
                f"To train without it, remove it, or name the columns with {flags}."
            )


def find_answers(known: Collection[str], columns: Columns) -> Shape | None:
    """The shape for supervised tuning: by the columns that the user named, or else by the usual names."""
    if columns.prompt:
        question, *others = map(canonical, columns.prompt)
        return Shape("question and answer", (question, canonical(columns.completion)), tuple(others))
    if columns.messages:
        return Shape("messages", (canonical(columns.messages),))
    if columns.text and (columns.text != "text" or "text" in known):  # files for `trl sft` spell out that default
        return Shape("text", (canonical(columns.text),))
    if "input_ids" in known:
        return Shape("tokens", ("input_ids",))
    if "prompt" in known and "completion" in known:
        return Shape("prompt and completion", ("prompt", "completion"))
    for name in CONVERSATIONS:
        if name in known:
            return Shape("messages", (name,))
    questions, answers = ([name for name in names if name in known] for names in (QUESTIONS, ANSWERS))
    if not (questions and answers):
        return Shape("text", ("text",)) if "text" in known else None
    # Alpaca's own `text` repeats its other columns.
    has_rival_text = "text" in known and questions[0] != "instruction"
    if len(answers) > 1 or len(set(questions) - {"input"}) > 1 or has_rival_text:
        rivals = ", ".join(map(repr, questions + answers + ["text"] * has_rival_text))
        raise RowError(f"has the columns {rivals}, which can be read in several ways. {_NAME_THEM}")
    more = tuple(name for name in ("input", "context") if name != questions[0])
    return Shape("question and answer", (questions[0], answers[0]), more)


def read_text(row: Mapping[str, Any], name: str) -> str:
    if isinstance(value := row[name], list | dict | bytes):
        raise RowError(f"has a {type(value).__name__} in '{name}', where text belongs. {_NAME_THEM}")
    return as_text(value)
