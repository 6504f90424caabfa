"""The rows with which a microbatch will call the model, and one packed row that holds those of a whole pass."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.contracts.head import next_token_targets
from trainboost_kit.kernels.tensors import upload
from trainboost_kit.models.files import fixed_frequencies_limit
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import share_prefixes
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import has_more_than_text, labels_in, pooled_tokens, read_batch
from trainboost_padding_free.spans import Indices

_INPUTS, _LABELS = ("input_ids", "attention_mask", "position_ids"), ("labels", "shift_labels")
_UNSERVED_OPTIONS = ("use_cache", "output_hidden_states", "output_attentions", "logits_to_keep", "ignore_index")
_MERGEABLE = Tensor | int | float | str | None  # a list may hold a value for each row, as PEFT's `adapter_names` does


class Rows:
    """One call that is expected, read onto the host. Raises `LeaveStock` if packing would change its result."""

    saved = 0
    """The tokens that a merged pass is sure not to compute."""

    def __init__(self, kwargs: Mapping[str, Any], patches: Sequence[BackbonePatch], reads_padding: bool) -> None:
        """`patches` are those of the models that may get the call, the trained one first."""
        if others := [name for name, value in kwargs.items() if not isinstance(value, _MERGEABLE)]:
            raise LeaveStock(f"the batch has {others[0]}")
        planner, config = patches[0].planner, patches[0].config
        labels = {} if planner.is_classifier else {name: kwargs.get(name) for name in _LABELS}
        self._expected = {name: kwargs.get(name) for name in _INPUTS} | labels
        batch = read_batch(dict(kwargs), labels, config)
        if (tokens := batch.tokens) is None or (labels_in(labels) is not None and batch.scored is None):
            raise LeaveStock("the batch has embeddings, or labels that are not one for each token")
        if planner.is_classifier:
            batch = batch._replace(scored=pooled_tokens(batch, config))
        elif reads_padding and batch.padding is not None:
            raise LeaveStock("the predictions include padded positions")
        for patch in reversed(patches):
            self.documents = patch.planner.documents(batch)
            if batch.positions.max() + 1 >= fixed_frequencies_limit(patch.config):
                raise LeaveStock("its rotary frequencies depend on the batch's length")
        self.shape, self.tokens, self.positions = tokens.shape, tokens.ravel(), batch.positions.ravel()
        if any((np.diff(self.positions[each]) != 1).any() for each in self.documents):
            raise LeaveStock("a row has padding or a gap in its middle")

    def __len__(self) -> int:
        """The real tokens, less those `saved`."""
        return sum(map(len, self.documents)) - self.saved

    def repeated(self) -> int:
        """The tokens that repeat another document's prefix."""
        return sum(share_prefixes(self.documents, self.positions, self.tokens)[1])

    def match(self, kwargs: dict[str, Any]) -> bool:
        """Whether a call has these rows. It may leave the labels out."""
        if has_more_than_text(kwargs) or any(_is_set(kwargs.get(name)) for name in _UNSERVED_OPTIONS):
            return False
        names = _INPUTS if labels_in(kwargs) is None else self._expected
        return all(_equal(kwargs.get(name), self._expected[name]) for name in names)

    def targets(self) -> Tensor:
        return next_token_targets(self._expected["labels"], self._expected["shift_labels"]).flatten()


class _Part(NamedTuple):
    shape: tuple[int, ...]
    sources: Tensor
    """The microbatch's real tokens, among its own positions."""
    places: Tensor
    """The same tokens, in the packed row."""


class PackedRow:
    """Every document of several microbatches, end to end, as a collator without padding would give them."""

    def __init__(self, microbatches: Sequence[Rows], device: torch.device) -> None:
        self._microbatches = microbatches
        offsets = np.cumsum([0, *(len(rows.tokens) for rows in microbatches)])
        tokens = np.concatenate([rows.tokens for rows in microbatches])
        positions = np.concatenate([rows.positions for rows in microbatches])
        documents = [each + offsets[at] for at, rows in enumerate(microbatches) for each in rows.documents]
        # Left padding starts a document above position 0. In this order, none seems to continue the one before it.
        order = np.concatenate(sorted(documents, key=lambda each: -positions[each[0]]))
        places = [np.flatnonzero((start <= order) & (order < end)) for start, end in pairwise(offsets)]
        sources = [order[each] - start for each, start in zip(places, offsets, strict=False)]
        ids, position_ids, self._order, *rest = _upload(
            [tokens[order], positions[order], order, *sources, *places], device
        )
        self.inputs = {"input_ids": ids[None], "position_ids": position_ids[None]}
        count = len(microbatches)
        self._parts = [_Part(rows.shape, rest[at], rest[count + at]) for at, rows in enumerate(microbatches)]

    def shift_labels(self) -> Tensor:
        return torch.cat([rows.targets() for rows in self._microbatches]).to(self._order.device)[self._order][None]

    def is_per_token(self, value: Any) -> bool:
        length = len(self._order)
        return isinstance(value, Tensor) and (value.shape[:2] == (1, length) or value.shape[:1] == (length,))

    def unpack(self, values: Tensor, index: int) -> Tensor:
        """One microbatch's part of `[1, tokens, ...]` or `[tokens, ...]`, in its own shape, and zero at its padding."""
        part = self._parts[index]
        if values.shape[:2] == (1, len(self._order)):
            return self.unpack(values.squeeze(0), index).unflatten(0, part.shape)
        padded = values.new_zeros(part.shape[0] * part.shape[1], *values.shape[1:])
        own = values.index_select(0, part.places.to(values.device))
        return padded.index_copy_(0, part.sources.to(values.device), own)


def _upload(arrays: list[Indices], device: torch.device) -> list[Tensor]:
    """In one copy."""
    whole = upload(torch.from_numpy(np.concatenate(arrays)), device)
    return [each.detach() for each in whole.split([len(each) for each in arrays])]


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _equal(found: Any, expected: Tensor | None) -> bool:
    if not isinstance(found, Tensor) or expected is None:
        return found is expected
    return found is expected or torch.equal(found, expected.to(found.device))
