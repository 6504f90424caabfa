"""Finds what an encoder may skip, by running a few tokens three ways: stock, unpadded, and with noise as padding.

An output that the noise leaves exactly as it was reads no padded position, in any precision.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainboost_kit.contracts.head import IGNORE_INDEX
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import Layout, keep_first
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.twins import Parts, UnpaddedPass

CONSTANT_HEAD = "its head gives every row the same logits, which hides what it reads"
_SOURCE, _TARGET = np.array([10, 7, 4]), np.array([3, 6, 2])


class Findings(NamedTuple):
    gaps: frozenset[str]
    """The outputs that have a value for each position, and so lack the padded ones."""
    has_token_labels: bool
    reads_first_token: bool = False
    """Whether the head reads nothing else of the last layer."""
    scores_labels_alone: bool = False
    """Whether its loss is the same if the head gets only the labelled positions."""
    only_shifts_labels: bool = False
    """Whether a call with no `decoder_input_ids` is the same as one with those that its labels give."""


class _NoisyLayout(Layout):
    def restore(self, flat: Tensor) -> Tensor:
        padded = super().restore(flat)
        noise = torch.randn(padded.shape, generator=torch.Generator().manual_seed(0)).to(padded)
        return torch.where(self.kept.view(*self.shape, *[1] * (padded.ndim - 2)), padded, noise)


def is_bare(model: Any) -> bool:
    """Whether it has no head."""
    return model.base_model is model and model.get_output_embeddings() is None


def compare_with_stock(model: Any, parts: Parts) -> Findings:
    """Raises `LeaveStock` if the model can't run unpadded."""
    with checks.checking(model, "it doesn't run unpadded"), torch.random.fork_rng(devices=[]):
        plain, inputs = _small_batch(model, parts)
        stock = type(model).forward(model, **inputs)
        if "logits" in stock and torch.equal(stock.logits[0], stock.logits[1]):
            raise LeaveStock(CONSTANT_HEAD)
        if has_labels := "logits" in stock and stock.logits.ndim == 3:
            labels = stock.logits.argmax(-1).masked_fill(~(plain.target or plain.source).kept, IGNORE_INDEX)
            labels[0, 1] = IGNORE_INDEX
            inputs["labels"] = labels
            stock = type(model).forward(model, **inputs)
        findings = Findings(_find_gaps(model, plain, inputs, stock), has_labels)
    if has_labels and "logits" not in findings.gaps:
        raise LeaveStock("the shape of its logits depends on its labels")
    if findings.gaps - {"encoder_last_hidden_state"} and not (has_labels or is_bare(model)):
        raise LeaveStock("its head reads padded positions")

    with suppress(LeaveStock), checks.checking(model, "it can skip only padding"):
        if not findings.gaps:
            first = replace(plain, first=keep_first(np.ones(3, int), 10, plain.source.places.device))
            return findings._replace(reads_first_token=not _find_gaps(model, first, inputs, stock))
        if has_labels and parts.head is not None:
            findings = findings._replace(scores_labels_alone=_scores_labels_alone(model, plain, inputs, stock))
            return findings._replace(only_shifts_labels=plain.target is not None and _only_shifts(model, inputs))
    return findings


def _small_batch(model: Any, parts: Parts) -> tuple[UnpaddedPass, dict[str, Any]]:
    device, is_paired = checks.input_device(model), model.config.is_encoder_decoder
    plain = UnpaddedPass(parts, source := keep_first(_SOURCE, 10, device))
    inputs = {"input_ids": _tokens(model, source), "attention_mask": source.kept.long(), "return_dict": True}
    if is_paired and (parts.head is not None or is_bare(model)):
        plain.target = keep_first(_TARGET, 6, device)
        inputs["decoder_input_ids"] = _tokens(model, plain.target)
    elif is_paired:  # a classifier's decoder gets the same tokens
        plain.target = keep_first(np.full(3, 10), 10, device)
    return plain, inputs


def _find_gaps(model: Any, unpadded: UnpaddedPass, inputs: dict[str, Any], stock: Any) -> frozenset[str]:
    fields: Any = {name: _NoisyLayout(**vars(x)) for name, x in vars(unpadded).items() if isinstance(x, Layout)}
    noisy = replace(unpadded, ran=set(), **fields)
    ours, disturbed = unpadded.run(model, inputs), noisy.run(model, inputs)
    tensors = {name: value for name, value in stock.items() if isinstance(value, Tensor)}
    gaps = frozenset(name for name in tensors if not torch.equal(ours[name], disturbed[name]))
    by_shape: dict[Any, Tensor] = {
        each.shape: each.kept for each in (unpadded.target, unpadded.source) if each is not None
    }
    for name, expected in tensors.items():
        read = by_shape.get(expected.shape[:2]) if name in gaps else expected.new_ones((), dtype=torch.bool)
        if read is None or not torch.equal(ours[name][read], disturbed[name][read]):
            raise LeaveStock("its results depend on padded positions")
        if name != "loss" and not _near(model, ours[name][read], expected[read]):
            raise LeaveStock("unpadding changes its outputs")
    if noisy.ran != unpadded.parts.layers.keys():
        raise LeaveStock("it doesn't run all of its layers")
    return gaps


def _scores_labels_alone(model: Any, unpadded: UnpaddedPass, inputs: dict[str, Any], stock: Any) -> bool:
    labels = inputs["labels"].flatten()
    labelled = (labels != IGNORE_INDEX).nonzero()[:, 0]
    ours = replace(unpadded, labelled=labelled).run(model, inputs)
    losses = [(stock.loss, stock.logits.flatten(0, 1), labels), (ours.loss, ours.logits[0], labels[labelled])]
    is_plain = all(torch.allclose(loss.float(), cross_entropy(x.float(), y), 0.02, 1e-3) for loss, x, y in losses)
    return is_plain and _near(model, ours.logits[0], stock.logits.flatten(0, 1)[labelled])


def _only_shifts(model: Any, inputs: dict[str, Any]) -> bool:
    """Some models then also mask the decoder's padding token, wherever it is."""
    labels = inputs["labels"].clone()
    labels[1, 1] = model.config.pad_token_id
    logits = (
        type(model).forward(model, **inputs | {"labels": labels, "decoder_input_ids": ids}).logits
        for ids in (None, model.prepare_decoder_input_ids_from_labels(labels))
    )
    return torch.equal(*logits)


def _near(model: Any, actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and checks.near(model, actual, expected, actual.new_ones(()))


def _tokens(model: Any, layout: Layout) -> Tensor:
    """Each row ends as a tokenizer would end it, since some classifiers look for that token."""
    tokens, lengths = checks.random_tokens(model, *layout.shape), np.array(layout.spans.query_lengths)
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and model.config.is_encoder_decoder:
        tokens[tokens == end] -= 1
        tokens[np.arange(len(tokens)), lengths - 1] = end
    return torch.from_numpy(tokens).to(layout.places.device)
