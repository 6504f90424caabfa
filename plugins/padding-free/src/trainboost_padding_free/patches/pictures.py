"""Flattens a batch that has pictures. The backbone first merges them into the embeddings, and works out positions and
masks, all in the caller's shape. What it then gives its text model is flattened.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.contracts.context import MaskedBlock
from trainboost_kit.kernels.tensors import upload
from trainboost_kit.outputs.readers import Call
from trainboost_kit.patching.patches import LeaveStock, Patch
from trainboost_kit.patching.plans import planned
from trainboost_kit.patching.threads import PerThread, in_this_thread
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.batch import BATCH_ARGUMENTS, Batch
from trainboost_padding_free.patches.flat import complete_inputs, make_context, run_in_context
from trainboost_padding_free.patches.interface import IGNORED_BY_ATTENTION
from trainboost_padding_free.patches.tower import TowerPatch
from trainboost_padding_free.spans import Indices

_TEXT = ("input_ids", "attention_mask", "position_ids", "output_attentions", "is_causal", "use_cache")
_BY_TOKEN = ("inputs_embeds", "per_layer_inputs", "visual_pos_masks")
_BY_PICTURE_TOKEN = "deepstack_visual_embeds"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_KNOWN = {*_BY_TOKEN, _BY_PICTURE_TOKEN, *_TOKEN_TYPES, *BATCH_ARGUMENTS, *IGNORED_BY_ATTENTION}

Run = tuple[int, int, int]
"""A row, and the start and end of a run of tokens in it that attend both ways."""


class _PictureCall(NamedTuple):
    batch: Batch
    outer: dict[str, Any]
    """The backbone's arguments."""
    call: Call
    pictures: list[Indices | None]
    """What each call of the tower has found."""


class PicturePatch(Patch):
    """On the text model."""

    backbone: BackbonePatch
    tower: TowerPatch
    current = PerThread[_PictureCall | None](None)

    @torch.compiler.disable
    def run_backbone(self, kwargs: dict[str, Any], call: Call) -> Any:
        backbone = self.backbone
        if (batch := backbone.batch_to_plan({name: kwargs.get(name) for name in _TEXT}, call)) is None:
            return backbone.stock(**kwargs)
        backbone.note_skipped(kwargs, call, batch)
        current = _PictureCall(batch, kwargs, call, [])
        with (
            in_this_thread(self, "current", current),
            in_this_thread(self.tower, "found", current.pictures),
            in_this_thread(self.tower, "is_unread", call.is_known and call.reason is None),
            planned(call.model_state),
        ):
            return backbone.stock(**kwargs | {"use_cache": False})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (current := self.current) is None:
            return self.stock(*args, **kwargs)
        backbone, batch = self.backbone, current.batch
        try:
            _check_arguments(args, kwargs, batch)
            masks = _dense_masks(kwargs.get("attention_mask"))
            runs = self._bidirectional_runs(masks, batch)
            content = self._content(current, kwargs.get("position_ids"), runs)
            batch = batch._replace(tokens=content, looks_ahead=bool(runs), may_shift=False)
            layout = backbone.planner.plan(batch, current.call)
        except LeaveStock as reason:
            self.record.count(str(reason))
            return self.stock(*args, **kwargs)
        layout.keeps_shape = False  # packed rows with pictures run as one row
        backbone.count(layout)
        backbone.planner.choose_backends(layout)
        context = make_context(layout, backbone.support.segments(layout))
        flat = complete_inputs(_flat_arguments(kwargs, layout), context)
        if runs:
            flat["attention_mask"] = {
                kind: replace(context, window=self._window(kind), blocks=_blocks(each, runs, layout))
                for kind, each in masks.items()
            }
        return backbone.restore(layout, run_in_context(self.stock, context, flat))

    def _window(self, kind: str) -> int | None:
        return self.backbone.config.sliding_window if kind == "sliding_attention" else None

    def _bidirectional_runs(self, masks: dict[str, Tensor | None], batch: Batch) -> list[Run]:
        """The runs of tokens whose masks are not plainly causal, each up to the last token that it sees."""
        shape, dense = batch.positions.shape, {kind: each for kind, each in masks.items() if each is not None}
        if not dense:
            return []
        real = np.ones(shape, bool) if batch.real is None else batch.real
        if len(self.backbone.planner.documents(batch)) != real.any(1).sum():
            raise LeaveStock("rows with pictures are packed")
        keys = upload(torch.from_numpy(real), batch.device)
        columns = torch.arange(shape[1], device=batch.device)
        distance, ends = columns[:, None] - columns, torch.zeros(shape, dtype=torch.long, device=batch.device)
        for kind, mask in dense.items():
            plain = (distance >= 0) & (distance < (self._window(kind) or shape[1])) & keys[:, None]
            last = (shape[1] - mask.flip(2).byte().argmax(2)).maximum(columns + 1)
            last += (mask & ~keys[:, None]).any(2) * shape[1]
            ends = ends.maximum(last * ((mask != plain).any(2) & keys))
        reach = np.maximum.accumulate(ends.cpu().numpy(), 1)
        if reach.max() > shape[1] or not masks.keys() <= {"full_attention", "sliding_attention"}:
            raise LeaveStock("its attention masks are neither causal nor bidirectional within pictures")
        edges = np.argwhere(np.diff(reach > np.arange(shape[1]), prepend=False, append=False))
        return [(row, first, end) for row, first, _, end in edges.reshape(-1, 4).tolist()]

    def _content(self, current: _PictureCall, positions: Tensor | None, runs: list[Run]) -> Indices | None:
        """An ID for each token, which is equal only for equal inputs. None if the inputs can't be compared."""
        assert current.batch.tokens is not None
        tokens, outer = current.batch.tokens.copy(), current.outer
        pictures = current.pictures[-1] if current.pictures else None
        media = {name for name, each in outer.items() if isinstance(each, Tensor) and each.is_floating_point()}
        is_picture = tokens == getattr(self.backbone.module.config, "image_token_id", -1)
        if media - {"pixel_values", *IGNORED_BY_ATTENTION, "attention_mask"} or outer.get("mm_encoder_outputs"):
            return None
        if "pixel_values" in media:
            if pictures is None or len(pictures) != is_picture.sum():
                return None
            tokens[is_picture] = -1 - pictures
        axes: Any = [] if positions is None else positions.reshape(-1, *positions.shape[-2:]).cpu().numpy()
        features = np.stack(np.broadcast_arrays(tokens, *axes), -1).reshape(tokens.size, -1)
        content, run_ids = np.unique(features, axis=0, return_inverse=True)[1].reshape(tokens.shape), dict[bytes, int]()
        for row, first, end in runs:  # a prefix takes all of a run, or none
            content[row, first:end] = -1 - run_ids.setdefault(content[row, first:end].tobytes(), len(run_ids))
        return content


def _check_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch) -> None:
    for name, value in kwargs.items():
        if isinstance(value, Tensor | list | tuple) and name not in _KNOWN:
            raise LeaveStock(f"the batch has {name}")
    embeddings = kwargs.get("inputs_embeds")
    if args or embeddings is None or embeddings.shape[:2] != batch.positions.shape:
        raise LeaveStock("the text model doesn't get one embedding for each token")


def _dense_masks(given: Any) -> dict[str, Tensor | None]:
    """For each kind of layer, which keys each query sees, if the backbone has worked that out."""
    if given is None or (isinstance(given, Tensor) and given.ndim == 2):
        return {}
    masks = given if isinstance(given, dict) else {"": given}
    dense: dict[str, Tensor | None] = {}
    for kind, mask in masks.items():
        if mask is not None and not (isinstance(mask, Tensor) and (mask.ndim == 2 or mask.shape[1] == 1)):
            raise LeaveStock("its attention masks are neither causal nor bidirectional within pictures")
        rows = None if mask is None or mask.ndim == 2 else mask[:, 0]
        dense[kind] = rows == 0 if rows is not None and rows.is_floating_point() else rows
    return dense


def _blocks(mask: Tensor | None, runs: list[Run], layout: Layout) -> tuple[MaskedBlock, ...]:
    if mask is None:
        return ()
    places, blocks = layout.places.cpu().view(layout.shape), {}
    for row, first, end in runs:
        columns = (places[row, :end] >= 0).nonzero()[:, 0]
        queries = columns[columns >= first]
        own = mask.expand(layout.shape[0], -1, -1)[row, queries.to(mask.device)][:, columns.to(mask.device)]
        query_places, key_places = (upload(places[row, each], mask.device) for each in (queries, columns))
        blocks[int(places[row, first])] = MaskedBlock(query_places, key_places, own)
    return tuple(blocks.values())


def _flat_arguments(kwargs: dict[str, Any], layout: Layout) -> dict[str, Any]:
    flat = {name: value for name, value in kwargs.items() if name not in BATCH_ARGUMENTS and "token_type" not in name}
    flat |= {name: layout.flatten(kwargs[name]) for name in _BY_TOKEN if kwargs.get(name) is not None}
    flat["position_ids"] = layout.inputs["position_ids"]
    if (positions := kwargs.get("position_ids")) is not None:
        by_token = positions.expand(*positions.shape[:-2], *layout.shape).flatten(-2)
        flat["position_ids"] = by_token[..., layout.sources.to(positions.device)].unsqueeze(-2)
    if kwargs.get(_BY_PICTURE_TOKEN) is not None:
        ranks = (kwargs["visual_pos_masks"].flatten().cumsum(0) - 1).view(layout.shape)
        wanted = layout.flatten(ranks)[flat["visual_pos_masks"]]
        flat[_BY_PICTURE_TOKEN] = [each[wanted.to(each.device)] for each in kwargs[_BY_PICTURE_TOKEN]]
    return flat
