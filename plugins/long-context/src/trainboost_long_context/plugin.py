"""Options and hooks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic import field_validator
from transformers import PreTrainedConfig, TrainingArguments

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord, Stage
from trainboost.options import Options
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.trainers import frozen_models
from trainboost_kit.host.buffers import POOL_CALLBACK, pool_buffers
from trainboost_kit.host.memory import check_size_or_auto, parse_size
from trainboost_kit.models.per_model import PerModel
from trainboost_kit.patching.plugin import PatchingPlugin
from trainboost_long_context.patches.modules import patch_layers
from trainboost_long_context.patches.recompute_planner import RecomputePlanner, Strictness

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import Trainer

_LOCKSTEP = (
    "each rank recomputes what its own batch needs, and these ranks must run their layers in lockstep. Use 'fsdp'."
)


class LongContextOptions(Options):
    activation_budget: str = "auto"
    """The most device memory that activations may hold, such as 8GB. `auto` is what is free at the first step."""
    strict: Strictness = True
    """Refuse a batch that can't keep to a stated budget. If false, it runs in the least memory, with a warning.

    With `first_batch`, only that one is refused, so a run that has begun is never stopped.
    """
    scratch_dir: str | None = None
    """Where a CPU puts the activations that don't fit. By default, the system's folder for temporary files."""

    _is_a_size = field_validator("activation_budget", mode="before")(check_size_or_auto)


class LongContextPlugin(PatchingPlugin):
    """Activations stay within a budget: recomputed, tiled and offloaded, no more than each batch needs."""

    stage = Stage.PLACEMENT
    options_class = LongContextOptions
    has_triton = False
    provides = (Capability.ACTIVATION_BUDGET,)
    conflicts: Mapping[str, str] = MappingProxyType(
        dict.fromkeys(
            (Capability.TENSOR_PARALLELISM, Capability.PIPELINE_STAGES, Capability.EXPERT_PARALLELISM), _LOCKSTEP
        )
    )

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = LongContextOptions.parse(configurations)
        budget = None if options.activation_budget == "auto" else parse_size(options.activation_budget)
        if options.scratch_dir and not Path(options.scratch_dir).is_dir():
            raise ConfigurationError(f"The scratch_dir {options.scratch_dir} doesn't exist. Make it, or name another.")
        self._effects: set[str] = set()
        self._planners = PerModel(
            lambda: RecomputePlanner(budget, bool(budget) and options.strict, options.scratch_dir, self._effects)
        )

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        self._effects = {effect for plugin in plugins for effect in plugin.memory_effects}

    def check_job(
        self, model_config: PreTrainedConfig, train_args: TrainingArguments | None, peft_config: "PeftConfig | None"
    ) -> None:
        _check_adapter(peft_config)
        names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
        options = {key: value for name in names for key, value in (getattr(train_args, name, None) or {}).items()}
        clashes = [f"checkpointing's '{key}'" for key in ("offload", "selective", "use_reentrant") if options.get(key)]
        clashes += [name for name in ("activation_offloading", "torch_compile") if getattr(train_args, name, False)]
        engines = {"deepspeed": "DEEPSPEED", "parallelism_config": "PARALLELISM_CONFIG"}
        for name, variable in engines.items():
            if getattr(train_args, name, None) or os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true":
                raise ConfigurationError(f"An activation budget doesn't work with {name}: {_LOCKSTEP}")
        if clashes:
            raise ConfigurationError(
                f"{clashes[0]} and an activation budget would both decide what is kept for backward. Drop one."
            )

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        _check_adapter(getattr(model, "active_peft_config", None))
        self._planners[model].train_args = train_args
        patch_layers(causal_lm(model), self._planners[model])
        pool_buffers(causal_lm(model))
        return model, modifiable_args

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [POOL_CALLBACK]

    def prepare(self, trainer: "Trainer") -> None:
        for model in (trainer.model, *frozen_models(trainer)):
            patch_layers(causal_lm(model), self._planners[model])

    def report(self) -> list[PatchRecord]:
        return [record for planner in self._planners for record in planner.records()]


def _check_adapter(config: Any) -> None:
    if getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        raise ConfigurationError("A learned prefix is in the KV cache, which recomputation lacks. Drop the budget.")


AccelerationPlugin.register_plugin(LongContextPlugin, configuration_paths=["training.long_context"])
