"""Takes the pictures out of a row, so that it reads as text, and puts them into its example as TRL wants them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainboost_kit.data.fields import Example, RowError, canonical, is_blank, is_structured, parse_json
from trainboost_kit.data.forms import as_conversation
from trainboost_kit.data.picture_files import SUFFIXES, find_picture, is_picture
from trainboost_kit.data.shapes import CONVERSATIONS

IMAGES = "images"
"""An example's list of paths. Its messages have a part of the type "image" for each."""

_COLUMNS = (
    *("image", "images", "image_path", "image_paths", "image_file", "image_name", "image_url"),
    *("img", "img_path", "picture", "pictures", "photo"),
)
_FILE_COLUMNS = ("file_name", "file_names", "filename", "file", "path", "file_path")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image_url", "image", "url", "path", "value", "content", "source")
_TAG = "<image>"
_PATH = re.compile(f".{{1,200}}({'|'.join(map(re.escape, SUFFIXES))})", re.IGNORECASE)
_OWN_TAG = "\ue000{}\ue001"  # for a picture that came in a message
_TAGS = re.compile(f"\n?({_TAG}|{_OWN_TAG.format('[0-9]+')})\n?")


@dataclass(frozen=True)
class Pictures:
    store: Path
    token: str = _TAG
    """The model's image token. Plain text that contains it gets no chat template."""
    column: str | None = None
    may_fetch: bool = False
    problem: str | None = None
    """Why the model's pictures can't be prepared here, with the cure."""

    def may_be_in(self, name: str) -> bool:
        return canonical(name) in ((canonical(self.column),) if self.column else _COLUMNS + _FILE_COLUMNS)

    def extract(self, row: dict[str, Any], folder: Path, rules: int) -> tuple[list[Any], list[Any]]:
        """Remove the pictures from a row with canonical names. Returns its columns' pictures, and its messages'."""
        listed, inline = [], list[Any]()
        for name in [*filter(self.may_be_in, row)]:
            value = parse_json(row[name], name) if is_structured(row[name]) else row[name]
            values = [each for each in (value if isinstance(value, list) else [value]) if not is_blank(each)]
            paths = (str(each).strip() for each in values)
            are_pictures = (
                is_picture(each, folder) if rules > 1 else each.lower().endswith(SUFFIXES) for each in paths
            )
            if self.column or name in _COLUMNS or all(are_pictures):
                listed += values
                del row[name]
        for name, value in row.items():
            value = parse_json(value, name) if name in CONVERSATIONS and is_structured(value) else value
            row[name] = [_tagged(each, inline) for each in value] if isinstance(value, list) else value
        return listed, inline

    def attach(self, example: Example, listed: list[Any], inline: list[Any], folder: Path) -> Example:
        if not (listed or inline):
            return example | {IMAGES: []}
        if self.problem:
            raise RowError(f"has a picture, but {self.problem}")
        if self.token not in str(example.get("prompt", example.get("text"))):  # only a template knows where it goes
            example = as_conversation(example)
        name = "messages" if "messages" in example else "prompt"
        if isinstance(example.get(name), list):
            example[name], listed = _placed(example[name], listed, inline)
            if any(_OWN_TAG[0] in each["content"] for each in _answers(example)):
                raise RowError("has a picture in an answer. Move it to the prompt.")
        return example | {IMAGES: [str(find_picture(each, folder, self.store, self.may_fetch)) for each in listed]}


def refuse_unused_pictures(columns: dict[str, Any], folder: Path) -> None:
    """Raise if one of these unused columns holds the path of a picture."""
    for name, value in columns.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str) and _PATH.fullmatch(each) and (folder / each).is_file():
                raise RowError(
                    f"has a picture in '{name}', which is not read. Add --image_column {name}, "
                    "or to train without it, name the other columns with their flags."
                )


def _answers(example: Example) -> list[Any]:
    return [message for name in ("completion", "chosen", "rejected") for message in example.get(name, ())]


def _tagged(message: Any, inline: list[Any]) -> Any:
    key = "value" if isinstance(message, dict) and "content" not in message else "content"
    if not (isinstance(message, dict) and isinstance(message.get(key), list)):
        return message
    parts = []
    for part in message[key]:
        if isinstance(part, dict) and part.get("type") in _PART_TYPES:
            source = next((part[each] for each in _PART_KEYS if part.get(each)), None)
            if source is not None and source not in inline:
                inline.append(source)
            part = {"type": "text", "text": _TAG if source is None else _OWN_TAG.format(inline.index(source))}
        parts.append(part)
    return message | {key: parts}


def _placed(messages: list[Any], listed: list[Any], inline: list[Any]) -> tuple[list[Any], list[Any]]:
    """Turn each tag into an image part, and order the pictures likewise. With no tags, they go before the question."""
    texts = [each["content"] if isinstance(each["content"], str) else "" for each in messages]
    if not (tags := "".join(texts).count(_TAG)) and listed:
        first = next((at for at, each in enumerate(messages) if each["role"] == "user"), 0)
        texts[first] = _TAG * len(listed) + texts[first]
    elif tags != len(listed):
        raise RowError(f"has places for {tags} pictures, such as {_TAG}, but lists {len(listed)}. Make them agree.")
    waiting, ordered, placed = iter(listed), [], []
    for message, text in zip(messages, texts, strict=True):
        parts: list[Any] = []
        for at, piece in enumerate(_TAGS.split(text)):
            if at % 2:
                ordered.append(next(waiting) if piece == _TAG else inline[int(piece[1:-1])])
            parts += [{"type": "image"}] if at % 2 else [{"type": "text", "text": piece}] if piece else []
        placed.append(message | {"content": parts} if parts else message)
    return placed, ordered
