"""Applies a layout to a trainer's model. The order of the parallelisms is all here."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer

from trainboost import PatchRecord
from trainboost_distributed.gradients import clip_globally
from trainboost_distributed.layout import DdpOptions, ParallelLayout
from trainboost_distributed.patches.blocks import find_blocks, split_block
from trainboost_distributed.patches.calls import intercept
from trainboost_distributed.patches.experts import find_expert_modules, split_experts
from trainboost_distributed.patches.pipeline import Pipeline
from trainboost_distributed.patches.replicas import replicate
from trainboost_distributed.patches.shards import Sharder, redirect_to_root
from trainboost_distributed.patches.stage import keep_own_stage
from trainboost_distributed.patches.tensor import TensorParallel, Vocabulary
from trainboost_distributed.ranks import Groups
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.placement import Placement, state_placement
from trainboost_kit.models.structure import repeated_layers
from trainboost_kit.outputs.stock_loss import trust_stock_loss

Records = Mapping[str, PatchRecord]


def parallelize(trainer: Trainer, layout: ParallelLayout, records: Records) -> ShardSpecs:
    model, device, ddp = causal_lm(trainer.model), trainer.args.device, layout.ddp or DdpOptions()
    groups, specs = Groups(layout, trainer.args.ddp_timeout), ShardSpecs(trainer.model, device)
    experts = find_expert_modules(model, layout.ep_degree) if layout.ep_degree > 1 else {}
    if layout.sharded_by:
        _broadcast_new_weights(specs)
        _split_layers(model, specs, layout, groups, records)
        for name, each in experts.items():
            split_experts(each, specs, groups.experts, records["dispatch"])
            records["dispatch"].patched.append(name)
        sharder = Sharder(model, specs, groups, layout.fsdp, experts.values()) if layout.fsdp else None
        _install(model, specs, sharder, records)
        clip_globally(trainer, specs, ddp)
        redirect_to_root(trainer)
        trust_stock_loss(trainer)
        # Ranks that share a model run each other's batches, and at worst one rank's experts get the group's tokens.
        batches = groups.model.size() * layout.ep_degree
        state_placement(model, Placement(groups.data.size() if layout.fsdp else 1, batches))
    specs.find_owners()

    # This adds autocast, and marks the model so that the trainer doesn't wrap it in a DDP of its own.
    prepared = trainer.accelerator.prepare_model(trainer.model, not layout.sharded_by, evaluation_mode=True)
    if not layout.fsdp and groups.data.size() > 1:
        # DDP can't see a pipeline's backward, and would average different experts. Those are reduced after backward.
        outside_ddp = list(specs) if layout.stages > 1 else specs.within(*experts.values())
        group = groups.data if layout.stages > 1 else groups.expert_replicas
        for spec in outside_ddp if group.size() > 1 else ():
            spec.reductions.append((group, group.size()))
        if any(spec.is_trained for spec in {*specs} - {*outside_ddp}):
            ignored = [name for spec in outside_ddp for name in spec.locations]
            prepared = replicate(prepared, trainer, groups.data, ddp, ignored, records["buckets"])
        else:
            records["buckets"].left[""] = "this layout averages its gradients after backward"
    trainer.model_wrapped = prepared
    return specs


def _broadcast_new_weights(specs: ShardSpecs) -> None:
    """Broadcast rank 0's adapters and new embeddings. The other weights come from one file."""
    for spec in specs:
        if spec.is_trained and not isinstance(spec.parameter, DTensor):
            dist.broadcast(value := spec.parameter.detach().to(specs.device).contiguous(), 0)
            spec.parameter.detach().copy_(value)


def _split_layers(model: Model, specs: ShardSpecs, layout: ParallelLayout, groups: Groups, records: Records) -> None:
    if groups.model.size() == 1:
        return
    vocabulary = Vocabulary(model, specs, groups.tensor, records["vocabulary"])
    if layout.tp_degree > 1:
        blocks, records["blocks"].left = find_blocks(model, layout.tp_degree)
        records["blocks"].patched = list(blocks)
        for block in blocks.values():
            split_block(block, specs, groups.tensor, records["blocks"])
    if layout.pipeline_parallel is None or layout.stages == 1:
        intercept(model, TensorParallel(model, vocabulary, groups.tensor, specs.device))
        return
    own = keep_own_stage(model, specs, groups)
    records["1f1b"].patched = [name for name, module in model.named_modules() if module in own]
    asked = layout.pipeline_parallel.microbatches
    parts = 4 * layout.stages if asked == "auto" else asked
    intercept(model, Pipeline(model, vocabulary, groups, parts, specs.device, records["1f1b"]))


def _install(model: nn.Module, specs: ShardSpecs, sharder: Sharder | None, records: Records) -> None:
    """Shard a layer at a time, so that no more than one is ever whole."""
    inside = set(specs.within(*repeated_layers(model)))
    for layer in repeated_layers(model):
        for spec in specs.within(layer):
            spec.install(specs.device)
        if sharder:
            sharder.shard_layer(layer)
    for spec in specs:
        if spec not in inside:
            spec.install(specs.device)
    if sharder:
        sharder.finish(records["shards"])
    else:
        model.to(specs.device)
