"""Applies a layout to a trainer's model. The order of the parallelisms is all here."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from trainboost import PatchRecord
from trainboost_distributed.gradients import clip_globally
from trainboost_distributed.layout import DdpOptions, Layout
from trainboost_distributed.patches.blocks import find_blocks, split_block
from trainboost_distributed.patches.calls import intercept
from trainboost_distributed.patches.experts import find_sets, split_set
from trainboost_distributed.patches.pipeline import Pipeline
from trainboost_distributed.patches.replicas import replicate
from trainboost_distributed.patches.shards import Sharder
from trainboost_distributed.patches.stage import keep_own_stage
from trainboost_distributed.patches.tensor import TensorParallel, Vocabulary
from trainboost_distributed.pieces import Pieces
from trainboost_distributed.ranks import Groups
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.models.structure import repeated_layers

Records = Mapping[str, PatchRecord]


def parallelize(trainer: Any, layout: Layout, records: Records) -> Pieces:
    model, device, ddp = causal_lm(trainer.model), trainer.args.device, layout.ddp or DdpOptions()
    groups, pieces = Groups(layout, trainer.args.ddp_timeout), Pieces(trainer.model, device)
    experts = find_sets(model, layout.ep_degree) if layout.ep_degree > 1 else {}
    if layout.cut_by:
        _start_alike(pieces)
        _share_layers(model, pieces, layout, groups, records)
        for name, each in experts.items():
            split_set(each, pieces, groups.experts, records["dispatch"])
            records["dispatch"].patched.append(name)
        sharder = Sharder(model, pieces, groups, layout.fsdp, experts.values()) if layout.fsdp else None
        _install(model, pieces, sharder, records)
        clip_globally(trainer, pieces, ddp)
    pieces.find_holders()

    # Autocast, and the mark that keeps the trainer from wrapping the model in a DDP of its own.
    prepared = trainer.accelerator.prepare_model(trainer.model, not layout.cut_by, evaluation_mode=True)
    if not layout.fsdp and groups.data.size() > 1:
        # DDP can't see a pipeline's backward, and would average unlike experts.
        apart = list(pieces) if layout.stages > 1 else pieces.within(*experts.values())
        group = groups.data if layout.stages > 1 else groups.expert_replicas
        for piece in apart if group.size() > 1 else ():
            piece.reductions.append((group, group.size()))
        if any(piece.is_trained for piece in {*pieces} - {*apart}):
            ignored = [name for piece in apart for name in piece.places]
            prepared = replicate(prepared, trainer, groups.data, ddp, ignored, records["buckets"])
        else:
            records["buckets"].left[""] = "this layout averages its gradients after backward"
    trainer.model_wrapped = prepared
    return pieces


def _start_alike(pieces: Pieces) -> None:
    """From rank 0's adapters and new embeddings. Parked weights come from one file."""
    for piece in pieces:
        if piece.is_trained and not isinstance(piece.parameter, DTensor):
            dist.broadcast(value := piece.parameter.detach().to(pieces.device).contiguous(), 0)
            piece.parameter.detach().copy_(value)


def _share_layers(model: Any, pieces: Pieces, layout: Layout, groups: Groups, records: Records) -> None:
    if groups.model.size() == 1:
        return
    vocabulary = Vocabulary(model, pieces, groups.tensor, records["vocabulary"])
    if layout.tp_degree > 1:
        blocks, records["blocks"].left = find_blocks(model, layout.tp_degree)
        records["blocks"].patched = list(blocks)
        for block in blocks.values():
            split_block(block, pieces, groups.tensor, records["blocks"])
    if layout.pipeline_parallel is None or layout.stages == 1:
        intercept(model, TensorParallel(model, vocabulary, groups.tensor, pieces.device))
        return
    own = keep_own_stage(model, pieces, groups)
    records["1f1b"].patched = [name for name, module in model.named_modules() if module in own]
    asked = layout.pipeline_parallel.microbatches
    parts = 4 * layout.stages if asked == "auto" else asked
    intercept(model, Pipeline(model, vocabulary, groups, parts, pieces.device, records["1f1b"]))


def _install(model: nn.Module, pieces: Pieces, sharder: Sharder | None, records: Records) -> None:
    """A layer at a time, so that no more than one is ever whole."""
    inside = set(pieces.within(*repeated_layers(model)))
    for layer in repeated_layers(model):
        for piece in pieces.within(layer):
            piece.install(pieces.device)
        if sharder:
            sharder.shard_layer(layer)
    for piece in pieces:
        if piece not in inside:
            piece.install(pieces.device)
    if sharder:
        sharder.finish(records["shards"])
    else:
        model.to(pieces.device)
