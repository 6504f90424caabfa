"""Tokenises rows in batches, to the tokens that TRL's trainers give them.

TRL tokenises one text at a time, on one core, and a prompt again with each of its answers. Here its own function for a
row runs twice over a batch: first to collect the texts that it asks for, and then to be handed their tokens.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pyarrow
from datasets import Dataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase
from trl import prepare_multimodal_messages

from trainboost_kit.compat.rebinding import global_used_by, rebind_all
from trainboost_kit.compat.trl import TOKENIZE, encodes_plainly, fingerprint, tokenizer_state
from trainboost_kit.data.fields import Example
from trainboost_kit.host.progress import Phase, phase

BATCH_ROWS = 256

_BATCH_CHARACTERS = 1 << 20  # the tokenizer keeps some 100 bytes for each token of a call
_TOKENS = pyarrow.list_(pyarrow.int32())
_ENCODING_OPTIONS = {"padding", "truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens"}
_MASKS = "return_assistant_tokens_mask"

Tokenize = Callable[..., Mapping[str, Any]]
"""Takes a processor, a text or a conversation, and the chat template's options."""


class _BatchedRows(Dataset):
    """Runs a trainer's tokenising step in batches, and its other steps as they are."""

    def map(self, function: Any = None, **options: Any) -> Dataset:
        if global_used_by(function, TOKENIZE) is None:  # an earlier step, such as adding the end token
            return in_batches(super().map(function, **options))
        settings = options.pop("fn_kwargs")
        key = cache_key(self, function, **settings)
        total = None if options.get("num_proc") else len(self)  # other processes can't count here
        with phase("Tokenising rows", total) as progress:
            tokenize = partial(_tokenize_batch, function, settings, self.features, progress)
            options |= {"batched": True, "batch_size": BATCH_ROWS, "new_fingerprint": key}
            return Dataset.map(self.with_format("arrow"), tokenize, **options).with_format(None)


def in_batches(rows: Any) -> Any:
    """The same rows, which a trainer will tokenise in batches. A stream is tokenised only as it is trained on."""
    if isinstance(rows, dict):
        return {name: in_batches(each) for name, each in rows.items()}
    if isinstance(rows, Dataset):
        (rows := copy.copy(rows)).__class__ = _BatchedRows
    return rows


def cache_key(rows: Dataset, function: Callable[..., Any], processing_class: Any, **settings: Any) -> str:
    """Names what `function` makes of the rows. `datasets` would take seconds, pickling the vocabulary in Python."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    processor = type(processing_class), getattr(processing_class, "chat_template", None), tokenizer_state(tokenizer)
    return Hasher.hash((fingerprint(rows), function, processor, settings))


def rows_of(batch: Mapping[str, list[Any]]) -> list[Example]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def each_row(rows: Any) -> Iterator[Example]:
    """Several times as fast as iterating a data set, which decodes a row at a time."""
    return chain.from_iterable(map(rows_of, rows.iter(BATCH_ROWS)))


def _tokenize_batch(function: Any, settings: Example, features: Any, progress: Phase, table: Any) -> Any:
    rows, requests = rows_of(features.decode_batch(table.to_pydict())), []

    def collect(processor: Any, given: Any, **options: Any) -> Example:
        requests.append((given, options))
        return {"input_ids": []}

    collecting = rebind_all(function, {TOKENIZE: collect})
    for row in rows:
        collecting(dict(row), **settings)  # a copy, since it may change the row
    found = iter(tokenize_all(global_used_by(function, TOKENIZE), settings["processing_class"], requests))
    finishing = rebind_all(function, {TOKENIZE: lambda *args, **options: next(found)})
    outputs = [finishing(row, **settings) for row in rows]
    progress.done += len(rows)
    added = {name: pyarrow.array([each[name] for each in outputs], _TOKENS) for name in outputs[0]}
    return pyarrow.table({name: table[name] for name in table.column_names} | added)


def tokenize_all(stock: Tokenize, processor: Any, requests: Sequence[tuple[Any, Example]]) -> list[Mapping[str, Any]]:
    """What `stock` gives for each text or conversation, with its options. Those with equal options go together."""
    groups, found = defaultdict(list), dict[int, Mapping[str, Any]]()
    for at, (given, options) in enumerate(requests):
        groups[type(given), repr(options)].append(at)
    for places in groups.values():
        inputs, options = [requests[at][0] for at in places], requests[places[0]][1]
        results = _together(processor, inputs, options) if len(inputs) > 2 else []
        if results:  # compare the first with stock, since a processor may add steps of its own
            expected = stock(processor, inputs[0], **options)
            results = results if all(expected[name] == values for name, values in results[0].items()) else []
        found.update(zip(places, results or (stock(processor, each, **options) for each in inputs), strict=True))
    return [found[at] for at in range(len(requests))]


def _together(processor: Any, inputs: list[Any], options: Example) -> list[Example]:
    """Each input's tokens, from batched calls. Empty where only the stock function is sure to be right."""
    tokenizer = getattr(processor, "tokenizer", processor)
    is_plain = _ENCODING_OPTIONS.isdisjoint(options) and not getattr(tokenizer, "sanitize_control_tokens", False)
    if not (is_plain and encodes_plainly(tokenizer)) or (options.get(_MASKS) and processor is not tokenizer):
        return []
    if isinstance(inputs[0], str):
        ids = _encode(tokenizer, inputs, add_special_tokens=True)
        return [{"input_ids": ids[text]} for text in inputs]
    if options.get(_MASKS):  # which need each token's place in its whole text
        parts = (tokenizer.apply_chat_template(part, **options) for part in _bounded(inputs))
        return [row for part in parts for row in rows_of({key: part[key] for key in ("input_ids", "assistant_masks")})]
    conversations = inputs if processor is tokenizer else [prepare_multimodal_messages(each) for each in inputs]
    texts = processor.apply_chat_template(conversations, tokenize=False, **options)
    return [{"input_ids": ids} for ids in ChatEncoder(tokenizer).encode(texts)]


class ChatEncoder:
    """Encodes what a chat template rendered. Texts are cut into turns, so that one which recurs is encoded once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._known = tokenizer, dict[str, list[int]]()
        self._mark: str | None = None

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self._mark is None:
            self._mark = (encodes_plainly(self._tokenizer) and _turn_mark(self._tokenizer, texts[0])) or ""
        if sum(map(len, self._known)) > _BATCH_CHARACTERS // 16 + 4 * len(texts[0]):
            self._known.clear()
        turns = [_split_before(self._mark, text) if self._mark else [text] for text in texts]
        new = [turn for each in turns for turn in each if turn not in self._known]
        self._known |= _encode(self._tokenizer, new, add_special_tokens=False)
        return [[*chain.from_iterable(map(self._known.__getitem__, each))] for each in turns]


def _encode(tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool) -> dict[str, list[int]]:
    """Each distinct text's tokens, on all cores."""
    encode = partial(tokenizer, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    parts = _bounded([*dict.fromkeys(texts)])
    return {text: ids for part in parts for text, ids in zip(part, encode(part)["input_ids"], strict=True)}


def _bounded(inputs: list[Any]) -> Iterator[list[Any]]:
    step = max(1, _BATCH_CHARACTERS * len(inputs) // (sum(len(str(each)) for each in inputs) + 1))
    return (inputs[start : start + step] for start in range(0, len(inputs), step))


def _turn_mark(tokenizer: PreTrainedTokenizerBase, sample: str) -> str | None:
    """The sample's commonest added token before which any text can be cut, and keep its tokens.

    The tokenizer itself cuts there first, unless the token takes in what comes before it, or may lie inside another.
    """
    added = () if tokenizer.split_special_tokens else tokenizer.added_tokens_decoder.values()
    inner = "".join(each.content[1:] for each in added)
    unsafe = [each.content for each in added if each.lstrip or each.single_word or each.normalized]
    marks = [each.content for each in added if each.content[0] in "<[" and each.content in sample]
    marks = [mark for mark in marks if mark[0] not in inner and not any(each.startswith(mark) for each in unsafe)]
    return max(marks, key=sample.count, default=None)


def _split_before(mark: str, text: str) -> list[str]:
    first, *others = text.split(mark)
    return [first, *(mark + each for each in others)]
