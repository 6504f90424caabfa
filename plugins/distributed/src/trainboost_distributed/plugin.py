"""A plugin for each section. Those of one file share a `Job`, and one of them acts for all."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch.distributed as dist

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord, Stage
from trainboost_distributed.job import Job
from trainboost_distributed.layout import (
    DdpOptions,
    FsdpOptions,
    Layout,
    PipelineParallelOptions,
    TensorParallelOptions,
)


class _SectionPlugin(AccelerationPlugin):
    stage = Stage.PLACEMENT
    requires_augmentation = True

    key: ClassVar[str]
    """Its field of `Layout`."""
    record_names: ClassVar[tuple[str, ...]]

    _job: Job
    _leads = False

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        assert self.options_class is not None
        self.options: Any = self.options_class.parse(configurations)

    @classmethod
    def backends(cls) -> dict[str, str]:
        return {name: "ready" if dist.is_backend_available(name) else "not in this torch" for name in ("nccl", "gloo")}

    def meet(self, readers: Mapping[str, Sequence[AccelerationPlugin]]) -> None:
        family = {
            plugin.key: plugin for each in readers.values() for plugin in each if isinstance(plugin, _SectionPlugin)
        }
        # `ddp` last, since it takes no part in the load.
        self._leads = self.key == min(family, key=lambda key: (key == "ddp", key))
        if self._leads:
            job = Job(Layout(**{key: plugin.options for key, plugin in family.items()}), readers)
            for plugin in family.values():
                plugin._job = job

    def check_job(self, model_config: Any, train_args: Any, peft_config: Any) -> None:
        if self._leads:
            self._job.check_job(model_config, train_args, peft_config)

    def check(self, model: Any, train_args: Any, modifiable_args: tuple[Any, ...]) -> None:
        if self._leads:
            self._job.check_model(model)

    def augmentation(
        self, model: Any, train_args: Any, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        if self._leads:
            self._job.guard(model)
            self._job.keep_on_host(model)
        return model, modifiable_args

    def callbacks(self, model: Any, **kwargs: Any) -> list[Any]:
        return [self._job] if self._leads else []

    def prepare(self, trainer: Any) -> None:
        if self._leads:
            self._job.prepare(trainer)

    def report(self) -> list[PatchRecord]:
        records = self._job.records
        shared = [name for name in ("buckets", "checkpoints") if self._leads and records[name].active]
        found = [records[name] for name in (*self.record_names, *shared)]
        for record in found:
            record.backend = str(dist.get_backend()) if dist.is_initialized() else record.backend
        return list({record.name: record for record in found}.values())


class _CuttingPlugin(_SectionPlugin):
    def loader_arguments(self, model_path: str, **kwargs: Any) -> dict[str, Any]:
        return self._job.loader_arguments(model_path, kwargs) if self._leads else kwargs

    def place(self, model: Any) -> Any:
        if self._leads:
            self._job.place(model)
        return model


class DdpPlugin(_SectionPlugin):
    """A copy of the model on each rank, with gradients averaged in buckets during backward."""

    key, options_class, record_names = "ddp", DdpOptions, ("buckets",)

    @classmethod
    def on_by_default(cls, model_config: Any) -> bool:
        return "LOCAL_RANK" in os.environ


class FsdpPlugin(_CuttingPlugin):
    """Weights, gradients and optimizer state in shards, with mixed precision."""

    key, options_class, record_names = "fsdp", FsdpOptions, ("shards",)


class TensorParallelPlugin(_CuttingPlugin):
    """Each attention, MLP and vocabulary shared among ranks."""

    key, options_class, record_names = "tensor_parallel", TensorParallelOptions, ("blocks", "vocabulary")


class PipelineParallelPlugin(_CuttingPlugin):
    """Layers shared out in stages, on the 1F1B schedule."""

    key, options_class, record_names = "pipeline_parallel", PipelineParallelOptions, ("1f1b",)


class ExpertParallelPlugin(_CuttingPlugin):
    """Experts shared out among `ep_degree` ranks. The section's other keys are the MoE plugin's."""

    key, record_names = "ep_degree", ("dispatch",)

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
