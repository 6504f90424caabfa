"""Reads calibration text, and cuts it into windows of tokens."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import ConfigurationError
from trainboost_kit.data.examples import Reader, check_file, format_of
from trainboost_kit.data.text import find_encoding, read_pieces

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_CHARACTERS_AT_A_TIME = 1 << 18


def check_text_path(path: Path) -> None:
    if not (path.is_file() and _is_prose(path)):
        check_file(path)


def read_windows(
    path: Path, tokenizer: "PreTrainedTokenizerBase", length: int, most: int, reader: Reader | None = None
) -> list[list[int]]:
    """Up to `most` windows from the start of the file, which is read only as far as they need."""
    tokens: list[int] = []
    for text in _pieces(path, tokenizer, replace(reader or Reader(), for_training=False)):
        tokens += tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= most * length:
            break
    # Models that were trained with a start token do badly without it.
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(0, len(tokens) - step + 1, step)][:most]


def _pieces(path: Path, tokenizer: "PreTrainedTokenizerBase", reader: Reader) -> Iterator[str]:
    if not _is_prose(path):
        yield from (_as_trained(each, path, tokenizer) for each in reader.read_file(path))
        return
    lines, size = [], 0
    for _, line in read_pieces(path, reader.encoding or find_encoding(path)):
        lines.append(line)
        if (size := size + len(line)) > _CHARACTERS_AT_A_TIME:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines)


def _is_prose(path: Path) -> bool:
    return format_of(path) == "text" or path.suffix.lower() in (".md", "")


def _as_trained(example: dict[str, Any], path: Path, tokenizer: "PreTrainedTokenizerBase") -> str:
    parts = [example[name] for name in ("text", "messages", "prompt", "completion") if name in example]
    if not parts:
        raise ConfigurationError(f"{path} holds tokens. Give text, conversations, or prompts and answers.")
    if isinstance(parts[0], str):
        return "".join(parts) + (tokenizer.eos_token or "\n\n")
    messages = [message for part in parts for message in part]
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in messages)
    return tokenizer.apply_chat_template(messages, tokenize=False)
