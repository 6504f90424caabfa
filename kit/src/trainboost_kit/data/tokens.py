"""Checks rows that are tokenised already, and applies the masks that the trainer would ignore."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

from trainboost_kit.data.fields import Example, RowError, parse_json

TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths")
MASK_COLUMNS = ("attention_mask", "loss_mask", "completion_mask", "assistant_masks")

_NO_LABEL = -100
_FIX = "Fix it, or remove the row."


def read_tokens(row: Mapping[str, Any], vocabulary: int | None) -> Example:
    found = {name: _integers(name, row[name]) for name in (*TOKEN_COLUMNS, *MASK_COLUMNS) if row.get(name) is not None}
    documents, length = found.pop("seq_lengths", None), len(found["input_ids"])
    for name, values in found.items():
        if len(values) != length:
            raise RowError(f"has {length:,} 'input_ids' but {len(values):,} '{name}'. {_FIX}")
        _check_range(name, set(values), vocabulary)
    if (real := found.pop("attention_mask", None)) is not None:
        found = {name: list(compress(values, real)) for name, values in found.items()}
    if "labels" in found or "loss_mask" in found:  # given labels, the trainer reads no mask
        masks = [found.pop(name) for name in MASK_COLUMNS if name in found]
        labels = found.get("labels", found["input_ids"])
        found["labels"] = [label if all(bits) else _NO_LABEL for label, *bits in zip(labels, *masks, strict=True)]
    if documents is None:
        return found
    if sum(documents) != len(found["input_ids"]) or min(documents, default=0) < 1:
        raise RowError(f"has 'seq_lengths' that don't add up to its {len(found['input_ids']):,} tokens. {_FIX}")
    return {**found, "seq_lengths": documents}


def _integers(name: str, values: Any) -> list[int]:
    values = parse_json(values, name)
    if not (isinstance(values, list) and all(isinstance(each, int) for each in values)):
        raise RowError(f"must have a list of token numbers in '{name}'. {_FIX}")
    return [int(each) for each in values]


def _check_range(name: str, values: set[int], vocabulary: int | None) -> None:
    limit = 2 if name in MASK_COLUMNS else vocabulary or 2**31
    for stray in (each for each in values if not 0 <= each < limit and (name, each) != ("labels", _NO_LABEL)):
        cure = _FIX if name in MASK_COLUMNS else "Tokenise it with this model's tokenizer."
        raise RowError(f"has {stray} in '{name}', whose values must be from 0 to {limit - 1:,}. {cure}")
