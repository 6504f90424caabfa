"""Options and hooks."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

import torch
from pydantic import PositiveInt
from transformers import PreTrainedConfig, TrainingArguments

from trainboost import AccelerationPlugin, MissingPackageError, PatchRecord
from trainboost.options import Options
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect, is_provided
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.trainers import frozen_models
from trainboost_kit.models.per_model import PerModel
from trainboost_kit.models.structure import has_experts
from trainboost_kit.patching.plugin import PatchingPlugin, not_a_language_model
from trainboost_moe.native import CUDA_LIBRARY, LIBRARY
from trainboost_moe.ops.dispatch import REPORTED
from trainboost_moe.patches.experts import patch_experts
from trainboost_moe.patches.load_log import LoadLog

if TYPE_CHECKING:
    from transformers import Trainer


class MoeOptions(Options):
    mlp_impl: Literal["grouped", "sparse"] = "grouped"
    """Grouped products, or block-sparse ones on stanford-stk."""
    ep_degree: PositiveInt = 1
    """How many ranks the experts are split among. Above 1, it needs trainboost-distributed."""


class MoePlugin(PatchingPlugin):
    """Dropless experts, and LoRA on them in factored form."""

    options_class = MoeOptions
    library = LIBRARY
    reason_to_skip = staticmethod(not_a_language_model)
    memory_effects = (MemoryEffect.LEAN_EXPERTS,)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = MoeOptions.parse(configurations)
        self._sparse, self._ep_degree = options.mlp_impl == "sparse", options.ep_degree
        if self._sparse and not find_spec("stk"):
            raise MissingPackageError("'mlp_impl: sparse' needs stanford-stk. Run: pip install 'stanford-stk<0.8'")
        if self._sparse and not torch.cuda.is_available():
            warnings.warn("There is no GPU, so the grouped CPU path runs in place of 'mlp_impl: sparse'.", stacklevel=1)
        self._records = PerModel(lambda: (PatchRecord("experts"), PatchRecord("expert_lora")))
        self._prepared: WeakSet[Any] = WeakSet()

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        return isinstance(model_config, PreTrainedConfig) and has_experts(model_config)

    @classmethod
    def backends(cls) -> dict[str, str]:
        routing = "not built; PyTorch's sort runs" if CUDA_LIBRARY.problem else "built"
        return {**super().backends(), "cuda routing": routing}

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        if self._ep_degree > 1 and not is_provided(Capability.EXPERT_PARALLELISM, plugins):
            raise MissingPackageError(
                "'ep_degree' needs the package trainboost-distributed. Install it, or set it to 1."
            )

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        patch_experts(causal_lm(model), self._sparse, *self._records[model])
        return model, modifiable_args

    def prepare(self, trainer: "Trainer") -> None:
        """The load log is the first callback, so that those that print and report see `expert_imbalance`."""
        trainer.callback_handler.callbacks.insert(0, LoadLog(self._ep_degree))
        self._prepared.add(trainer.model)
        for model in frozen_models(trainer):
            if has_experts(model.config):
                self.augmentation(model, trainer.args, (None,))

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [] if model in self._prepared else [LoadLog(self._ep_degree)]

    def report(self) -> list[PatchRecord]:
        found = []
        for experts, adapters in self._records:
            if experts.active and not experts.backend:  # compiled code can't record it
                experts.backend = REPORTED.backend
            adapters.backend = experts.backend
            found += [experts, adapters] if adapters.patched or adapters.left else [experts]
        return found


AccelerationPlugin.register_plugin(
    MoePlugin, configuration_paths=["training.moe.megablocks", "training.moe.scattermoe"]
)
