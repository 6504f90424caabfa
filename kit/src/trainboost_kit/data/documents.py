"""Cuts a document, which is a whole file of prose or source code, into windows of tokens. It holds a part at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from trainboost.errors import ConfigurationError

# Files of settings, such as .env, .yaml and .ini, are left out, since they often hold secrets.
PROSE = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex")
CODE = (
    *(".py", ".pyi", ".pyx", ".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".cu", ".cuh", ".rs", ".go", ".zig"),
    *(".java", ".kt", ".kts", ".scala", ".groovy", ".clj", ".cs", ".fs", ".vb", ".swift", ".m", ".mm", ".dart"),
    *(".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue", ".svelte", ".html", ".htm", ".css", ".scss", ".php"),
    *(".rb", ".pl", ".pm", ".lua", ".r", ".jl", ".hs", ".ml", ".ex", ".exs", ".erl", ".lisp", ".el", ".scm", ".lean"),
    *(".sh", ".bash", ".zsh", ".ps1", ".bat", ".sql", ".proto", ".cmake", ".f90", ".asm", ".v", ".sv", ".vhd", ".sol"),
)
WINDOW = 1024
"""The tokens in a window, unless the user says."""

_PART, _CONTEXT = 1 << 16, 256  # in characters


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_document(path: Path) -> bool:
    return suffix_of(path) in PROSE + CODE


@dataclass(frozen=True)
class Windows:
    tokenizer: Any
    length: int = WINDOW

    def cut(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The windows of the text that `pieces` make up. A blank text has none.

        Nothing predicts a window's first token, so that is the last one of the window before.
        """
        tokenizer, parts = self.tokenizer, self._tokens(pieces)
        if self.length < 2:
            raise ConfigurationError("A window of one token has nothing to predict. Raise --max_length.")
        if not (first := next(parts)):
            return
        marked = tokenizer("a")["input_ids"][:1]
        tokens = marked if marked != self._encode("a")[:1] else []  # the start token, if it adds one
        for part in chain([first], parts, [[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]]):
            tokens += part
            while len(tokens) > self.length:
                yield tokens[: self.length]
                del tokens[: self.length - 1]
        yield tokens

    def _tokens(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The whole text's tokens, in parts. Each follows the end of the last, or it would be encoded as a start."""
        context = text = ""
        for piece in pieces:
            for start in range(0, len(piece), _PART):
                text += piece[start : start + _PART]
                if len(text) >= _PART:
                    end = self._boundary(text)
                    yield self._encode_after(context, text[:end])
                    context, text = text[end - _CONTEXT : end], text[end:]
        yield self._encode_after(context, text) if context or text.strip() else []

    def _boundary(self, text: str) -> int:
        """A place near the end where a token ends, and where what follows changes no earlier token."""
        places = range(len(text) - _CONTEXT, len(text) - 2 * _CONTEXT, -1)
        for at in places:
            before = self._encode(text[at - _CONTEXT : at])
            if self._encode(text[at - _CONTEXT : at + _CONTEXT])[: len(before)] == before:
                return at
        return places[0]

    def _encode_after(self, context: str, text: str) -> list[int]:
        before, both = self._encode(context), self._encode(context + text)
        return both[len(before) :] if both[: len(before)] == before else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        """A special token's name in the text, as source code may have, stays text."""
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
