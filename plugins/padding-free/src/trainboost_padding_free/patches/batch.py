"""Reads a call's arguments onto the host, with one wait for the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig

from trainboost_kit.contracts import head as protocol
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import find_documents
from trainboost_padding_free.patches.interface import IGNORED_BY_ATTENTION
from trainboost_padding_free.spans import Indices

# The arguments that the layout replaces, with a collator's description of packed rows.
BATCH_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
BATCH_ARGUMENTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
BATCH_ARGUMENTS |= {"logits_to_keep"}  # Gemma 4's backbone takes it as a hint, and its head cuts the states again
_KNOWN = BATCH_ARGUMENTS | IGNORED_BY_ATTENTION - {"cache_position"}


class Batch(NamedTuple):
    """Each array is `[batch, length]`."""

    device: torch.device
    tokens: Indices | None
    positions: Indices
    real: NDArray[np.bool_] | None
    """Which positions aren't padding."""
    scored: NDArray[np.bool_] | None
    """Which positions predict a label."""
    looks_ahead: bool = False
    """Whether some tokens attend to later ones."""
    may_shift: bool = True
    """Whether the model will get the positions that the plan gives."""
    keeps_shape: bool = False
    """Whether the layers must get every position, in the caller's rows."""

    @property
    def padding(self) -> NDArray[np.bool_] | None:
        return None if self.real is None or self.real.all() else ~self.real


def labels_in(request: Mapping[str, Any]) -> Tensor | None:
    return request.get("labels") if request.get("shift_labels") is None else request["shift_labels"]


def is_packed(batch: Batch) -> bool:
    """Whether a row holds several documents."""
    rows = len(batch.positions) if batch.real is None else batch.real.any(1).sum()
    skips = batch.real is None and (np.diff(batch.positions) > 1).any()
    return not skips and len(find_documents(batch.positions, batch.real)) > rows


def has_more_than_text(kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and name not in _KNOWN for name, value in kwargs.items())


def read_batch(kwargs: dict[str, Any], request: Mapping[str, Any], config: PreTrainedConfig) -> Batch:
    """From the arguments of the backbone and of the model around it. Raises `LeaveStock`."""
    ids, mask, positions = (kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    inputs = kwargs.get("inputs_embeds") if ids is None else ids
    if inputs is None or inputs.ndim < 2 or (positions is None and kwargs.get("cu_seq_lens_q") is not None):
        raise LeaveStock("the batch has no rows of tokens, or is packed without position_ids")
    shape = inputs.shape[:2]
    _check_options(kwargs, config)
    if positions is not None and positions.ndim == 3 and bool((positions == positions[0]).all()):
        positions = positions[0]  # text has the same on every axis
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        raise LeaveStock("the attention mask is not one number for each token")
    if positions is not None and (positions.ndim != 2 or positions.is_floating_point()):
        raise LeaveStock("the positions are not one whole number for each token")
    if ids is not None and (ids.ndim != 2 or ids.is_floating_point()):
        raise LeaveStock("the batch has no rows of tokens")
    if inputs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise LeaveStock("a CUDA graph of the whole model can't follow each batch's documents")

    is_shifted, labels = request.get("shift_labels") is not None, labels_in(request)
    if labels is not None and (labels.shape != shape or labels.is_floating_point()):
        labels = None
    if mask is not None and mask.is_floating_point():
        mask = mask != 0
    tokens, places, real, targets = to_host([ids, positions, mask, labels], inputs.device)
    scored = None
    if targets is not None:
        scored = targets != request.get("ignore_index", protocol.IGNORE_INDEX)
        scored = scored if is_shifted else np.concatenate((scored[:, 1:], np.zeros((shape[0], 1), bool)), 1)
    places = np.broadcast_to(np.arange(shape[1]) if places is None else places, shape)
    return Batch(inputs.device, tokens, places, None if real is None else real != 0, scored)


def pooled_tokens(batch: Batch, config: PreTrainedConfig) -> NDArray[np.bool_]:
    """What a sequence classifier reads: each row's last token that isn't the config's padding, whatever the mask."""
    columns, padding = np.arange(batch.positions.shape[1]), getattr(config, "pad_token_id", None)
    if batch.tokens is None or padding is None:
        return np.broadcast_to(columns == columns[-1], batch.positions.shape)
    return columns == (columns * (batch.tokens != padding)).max(1, keepdims=True)


def _check_options(kwargs: dict[str, Any], config: PreTrainedConfig) -> None:
    if unknown := [name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in _KNOWN]:
        raise LeaveStock(f"the batch has {unknown[0]}")
    wants_weights = kwargs.get("output_attentions") or getattr(config, "output_attentions", False)
    if wants_weights or kwargs.get("is_causal") is False:
        raise LeaveStock("the caller asks for attention weights, or for attention that isn't causal")


def to_host(tensors: list[Tensor | None], device: torch.device) -> list[Any]:
    """Bring the tensors to the host, in one copy."""
    on_device = [each.reshape(-1).to(device) for each in tensors if each is not None and not each.is_cpu]
    sizes = [len(each) for each in on_device]
    fetched = iter(torch.cat(on_device).cpu().split(sizes) if on_device else ())
    return [
        None if each is None else (each if each.is_cpu else next(fetched).view(each.shape)).long().numpy()
        for each in tensors
    ]
