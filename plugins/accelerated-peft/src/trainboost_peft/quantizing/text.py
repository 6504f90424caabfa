"""Reads calibration text, and cuts it into windows of tokens."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError

_SHAPES = "'text', 'messages', or 'prompt' and 'completion'"
_CHARACTERS_AT_A_TIME = 1 << 18


def check_text_path(path: Path) -> None:
    if not path.is_file():
        raise ConfigurationError(f"The text file {path} doesn't exist. Check the path.")
    if path.suffix.lower() not in (".txt", ".md", ".jsonl", ".ndjson", ""):
        raise ConfigurationError(f"Can't take text from {path}. Use a .txt file, or .jsonl with {_SHAPES}.")


def read_windows(path: Path, tokenizer: Any, length: int, most: int) -> list[list[int]]:
    """Up to `most` windows from the start of the file, which is read only as far as they need."""
    tokens: list[int] = []
    for text in _pieces(path, tokenizer):
        tokens += tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= most * length:
            break
    # Models that were trained with a start token do badly without it.
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(0, len(tokens) - step + 1, step)][:most]


def _pieces(path: Path, tokenizer: Any) -> Iterator[str]:
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            if path.suffix.lower() in (".jsonl", ".ndjson"):
                rows = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                yield from (_row_text(line, f"{path}, line {number},", tokenizer) for number, line in rows)
            while text := file.read(_CHARACTERS_AT_A_TIME) + file.readline(_CHARACTERS_AT_A_TIME):
                if "\0" in text:  # binary, or UTF-16 with no byte-order mark
                    raise UnicodeError
                yield text
    except UnicodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _row_text(line: str, where: str, tokenizer: Any) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise ConfigurationError(f"{where} is not valid JSON ({error}). Mend or remove it.") from None
    row = row if isinstance(row, dict) else {}
    parts: list[Any] = (
        [row.get("prompt"), row["completion"]] if "completion" in row else [row.get("messages") or row.get("text")]
    )
    if all(isinstance(part, str) for part in parts):
        return "".join(parts) + (tokenizer.eos_token or "\n\n")
    messages: list[Any] = [message for part in parts for message in (part if isinstance(part, list) else [None])]
    if not messages or not all(isinstance(each, dict) and isinstance(each.get("content"), str) for each in messages):
        raise ConfigurationError(f"{where} has no text. Give each row {_SHAPES}.")
    if not tokenizer.chat_template:
        return "".join(f"{message['content']}\n\n" for message in messages)
    return tokenizer.apply_chat_template(messages, tokenize=False)
