"""A plugin for each section. The plugins of one configuration share a `DistributedJob`, which the leader drives."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist
from transformers import PreTrainedConfig, Trainer, TrainingArguments

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord, Stage
from trainboost_distributed.checks import SPLITS_ONLY_SUPERVISED
from trainboost_distributed.job import SPLITS_QUANTIZED, DistributedJob
from trainboost_distributed.layout import (
    DdpOptions,
    FsdpOptions,
    ParallelLayout,
    PipelineParallelOptions,
    TensorParallelOptions,
)
from trainboost_distributed.ranks import count_ranks
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect, Workload, is_provided
from trainboost_kit.contracts.head import Model

if TYPE_CHECKING:
    from peft import PeftConfig


class _SectionPlugin(AccelerationPlugin):
    stage = Stage.PLACEMENT
    requires_augmentation = True
    provides: Collection[str] = (Capability.SEVERAL_RANKS,)

    key: ClassVar[str]
    """Its field of `ParallelLayout`."""
    record_names: ClassVar[tuple[str, ...]]

    _job: DistributedJob
    _is_leader = False

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        assert self.options_class is not None
        self.options: Any = self.options_class.parse(configurations)

    @classmethod
    def backends(cls) -> dict[str, str]:
        return {name: "ready" if dist.is_backend_available(name) else "not in this torch" for name in ("nccl", "gloo")}

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        sections = {plugin.key: plugin for plugin in plugins if isinstance(plugin, _SectionPlugin)}
        # `ddp` leads only if it is alone, since it takes no part in the load.
        self._is_leader = self.key == min(sections, key=lambda key: (key == "ddp", key))
        if not self._is_leader:
            return
        layout = ParallelLayout(**{key: plugin.options for key, plugin in sections.items()})
        has_multipack = is_provided(Capability.TOKEN_BUDGET_BATCHES, plugins)
        job = DistributedJob(layout, has_multipack, is_provided(Capability.QUANTIZED_WEIGHTS, plugins))
        for key, plugin in sections.items():
            plugin._job, plugin.conflicts = job, _conflicts(key, layout)

    def check_job(
        self, model_config: PreTrainedConfig, train_args: TrainingArguments | None, peft_config: "PeftConfig | None"
    ) -> None:
        if self._is_leader:
            self._job.check_job(model_config, train_args, peft_config)

    def check(self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]) -> None:
        if self._is_leader:
            self._job.check_model(model)

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        if self._is_leader:
            self._job.guard(model)
            self._job.keep_on_host(model)
        return model, modifiable_args

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [self._job] if self._is_leader else []

    def prepare(self, trainer: Trainer) -> None:
        if self._is_leader:
            self._job.prepare(trainer)

    def report(self) -> list[PatchRecord]:
        records = self._job.records
        shared = [name for name in ("buckets", "checkpoints") if self._is_leader and records[name].active]
        found = [records[name] for name in (*self.record_names, *shared)]
        for record in found:
            record.backend = str(dist.get_backend()) if dist.is_initialized() else record.backend
        return list({record.name: record for record in found}.values())


def _conflicts(key: str, layout: ParallelLayout) -> dict[str, str]:
    found: dict[str, str] = {}
    if key == (layout.sharded_by or "ddp") and (layout.sharded_by or count_ranks() > 1):
        found[Capability.STREAMED_WEIGHTS] = "streaming runs in one process. Remove one of them."
    if key in layout.splits:
        found[Capability.QUANTIZED_WEIGHTS] = SPLITS_QUANTIZED.format(key=key)
        found |= dict.fromkeys(Workload, SPLITS_ONLY_SUPERVISED.format(key=key))
    return found


class _ShardingPlugin(_SectionPlugin):
    def loader_arguments(self, model_path: str, **kwargs: Any) -> dict[str, Any]:
        return self._job.loader_arguments(model_path, kwargs) if self._is_leader else kwargs

    def place(self, model: Any) -> Any:
        if self._is_leader:
            self._job.place(model)
        return model


class DdpPlugin(_SectionPlugin):
    """A copy of the model on each rank, with gradients averaged in buckets during backward."""

    key, options_class, record_names = "ddp", DdpOptions, ("buckets",)

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        return "LOCAL_RANK" in os.environ


class FsdpPlugin(_ShardingPlugin):
    """Weights, gradients and optimizer state in shards, with mixed precision."""

    key, options_class, record_names = "fsdp", FsdpOptions, ("shards",)
    provides = (Capability.SEVERAL_RANKS, Capability.SHARDED_WEIGHTS)
    memory_effects = (MemoryEffect.SHARDED_STATE,)


class TensorParallelPlugin(_ShardingPlugin):
    """Each attention, MLP and vocabulary split among ranks."""

    key, options_class, record_names = "tensor_parallel", TensorParallelOptions, ("blocks", "vocabulary")
    provides = (Capability.SEVERAL_RANKS, Capability.TENSOR_PARALLELISM)


class PipelineParallelPlugin(_ShardingPlugin):
    """Layers split into stages, on the 1F1B schedule."""

    key, options_class, record_names = "pipeline_parallel", PipelineParallelOptions, ("1f1b",)
    provides = (Capability.SEVERAL_RANKS, Capability.PIPELINE_STAGES)


class ExpertParallelPlugin(_ShardingPlugin):
    """Experts split among `ep_degree` ranks. The section's other keys are for whatever runs them."""

    key, record_names = "ep_degree", ("dispatch",)
    provides = (Capability.SEVERAL_RANKS, Capability.EXPERT_PARALLELISM)
    switch_keys = ("ep_degree",)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        self.options = configurations["ep_degree"]
        if type(self.options) is not int or self.options < 1:
            raise ConfigurationError("Bad value for 'ep_degree': it must be a number of ranks.")

    @classmethod
    def is_wanted(cls, section: Mapping[str, Any]) -> bool:
        return section.get("ep_degree", 1) != 1


AccelerationPlugin.register_plugin(DdpPlugin, ["training.distributed.ddp"])
AccelerationPlugin.register_plugin(FsdpPlugin, ["training.distributed.fsdp"])
AccelerationPlugin.register_plugin(TensorParallelPlugin, ["training.distributed.tensor_parallel"])
AccelerationPlugin.register_plugin(PipelineParallelPlugin, ["training.distributed.pipeline_parallel"])
AccelerationPlugin.register_plugin(ExpertParallelPlugin, ["training.moe.megablocks", "training.moe.scattermoe"])
