"""Options and hooks."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import PositiveInt, field_validator
from transformers import TrainerCallback

from trainboost import AccelerationPlugin, PatchRecord, Stage
from trainboost.options import Options
from trainboost_cuda_graphs.decoding import DecodeGraphs
from trainboost_cuda_graphs.layers import LayerGraphs, Limits
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect, is_provided
from trainboost_kit.contracts.decoding import set_step_runner
from trainboost_kit.contracts.graphs import SHARDED, UNDER_A_BUDGET, graphs_of, install_graphs
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.trainers import frozen_models
from trainboost_kit.host.memory import check_size_or_auto, parse_size
from trainboost_kit.models.per_model import PerModel
from trainboost_kit.patching.plugin import PatchingPlugin, not_a_language_model

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

_OBSTACLES = {
    Capability.ACTIVATION_BUDGET: UNDER_A_BUDGET,
    Capability.STREAMED_WEIGHTS: UNDER_A_BUDGET,
    Capability.SHARDED_WEIGHTS: SHARDED,
    Capability.PIPELINE_STAGES: SHARDED,
    Capability.EXPERT_PARALLELISM: SHARDED,
    Capability.TENSOR_PARALLELISM: SHARDED,
}
_NOT_FLAT = "graphs need flat batches. Add the section 'training.attention.padding_free'"


class CudaGraphsOptions(Options):
    when: Literal["host_bound", "always"] = "host_bound"
    """Capture only the sizes at which the first steps show that the host is the limit, or all."""
    max_graphs: PositiveInt = 12
    """The most sizes to capture for training. Evaluation and a reference pass may each have as many."""
    max_memory: str = "auto"
    """The most memory that a model's graphs may hold, such as 4GB. `auto` is a quarter of the GPU, if that is free."""

    _is_a_size = field_validator("max_memory", mode="before")(check_size_or_auto)


class CudaGraphsPlugin(PatchingPlugin):
    """The layers replay as CUDA graphs, where the host is the limit."""

    stage = Stage.PLACEMENT
    options_class = CudaGraphsOptions
    reason_to_skip = staticmethod(not_a_language_model)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = CudaGraphsOptions.parse(configurations)
        memory = None if options.max_memory == "auto" else parse_size(options.max_memory)
        self._limits = Limits(options.when == "always", options.max_graphs, memory)
        self._records = PerModel(lambda: PatchRecord("cuda_graphs"))
        self._decoding = PerModel(lambda: PatchRecord("decode_graphs", patched=["generate"]))
        self._obstacle: str | None = None

    @classmethod
    def backends(cls) -> dict[str, str]:
        return {"cuda": "ready" if torch.cuda.is_available() else "there is no GPU"}

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        reasons = (reason for capability, reason in _OBSTACLES.items() if is_provided(capability, plugins))
        self._obstacle = next(reasons, None if is_provided(Capability.UNPADDING, plugins) else _NOT_FLAT)
        self.memory_effects = () if self._obstacle else (MemoryEffect.GRAPH_POOL,)

    def augmentation(
        self, model: Model, train_args: "TrainingArguments | None", modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        self._install(model)
        return model, modifiable_args

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [_ReleaseGraphs()]

    def prepare(self, trainer: "Trainer") -> None:
        for model in frozen_models(trainer):
            if not self.reason_to_skip(model):
                self._install(model)

    def report(self) -> list[PatchRecord]:
        return [*self._records, *(each for each in self._decoding if each.calls or each.fallbacks)]

    def _install(self, model: Model) -> None:
        record, inner = self._records[model], causal_lm(model)
        if self._obstacle:
            record.left[inner.base_model_prefix] = self._obstacle
        elif not record.patched:
            record.patched = [inner.base_model_prefix]
            install_graphs(inner.base_model, LayerGraphs(inner.base_model, record, self._limits))
            set_step_runner(inner.base_model, DecodeGraphs(inner, self._decoding[model], self._limits))


class _ReleaseGraphs(TrainerCallback):
    """So that whatever follows training has the memory."""

    def on_train_end(self, *args: Any, model: Any = None, **kwargs: Any) -> None:
        if graphs := graphs_of(causal_lm(model).base_model):
            graphs.release()


AccelerationPlugin.register_plugin(CudaGraphsPlugin, ["training.cuda_graphs"])
