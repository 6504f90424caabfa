"""Options and hooks."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from trainboost import AccelerationPlugin, MissingPackageError, PatchRecord
from trainboost.options import Options
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.patching.plugin import PatchingPlugin
from trainboost_moe.native import CUDA_LIBRARY, LIBRARY
from trainboost_moe.ops.dispatch import RAN
from trainboost_moe.patches.experts import ExpertsState, patch_experts
from trainboost_moe.patches.load_log import LoadLog

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class MoeOptions(Options):
    mlp_impl: Literal["grouped", "sparse"] = "grouped"
    """Grouped products, or block-sparse ones on stanford-stk."""
    ep_degree: PositiveInt = 1
    """Ranks that share the experts out. Above 1, it needs trainboost-distributed."""


class MoePlugin(PatchingPlugin):
    """Dropless experts, and LoRA on them in factored form."""

    options_class = MoeOptions
    library = LIBRARY

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = MoeOptions.parse(configurations)
        self._sparse, self._ep_degree = options.mlp_impl == "sparse", options.ep_degree
        if self._sparse and not find_spec("stk"):
            raise MissingPackageError("'mlp_impl: sparse' needs stanford-stk. Run: pip install 'stanford-stk<0.8'")
        if self._sparse and not torch.cuda.is_available():
            warnings.warn("There is no GPU, so the grouped CPU path runs in place of 'mlp_impl: sparse'.", stacklevel=1)
        self._experts, self._adapters = PatchRecord("experts"), PatchRecord("expert_lora")
        self._layers: dict[str, ExpertsState] = {}
        self._log, self._is_logging = LoadLog(self._layers, self._ep_degree), False

    @classmethod
    def on_by_default(cls, model_config: Any) -> bool:
        return any(getattr(model_config.get_text_config(), name, None) for name in _EXPERT_COUNTS)

    @classmethod
    def backends(cls) -> dict[str, str]:
        routing = "not built; PyTorch's sort runs" if CUDA_LIBRARY.problem else "built"
        return {**super().backends(), "cuda routing": routing}

    def meet(self, readers: Mapping[str, Sequence[AccelerationPlugin]]) -> None:
        if self._ep_degree > 1 and any(list(each) == [self] for each in readers.values()):
            raise MissingPackageError(
                "'ep_degree' needs the package trainboost-distributed. Install it, or set it to 1."
            )

    def augmentation(
        self, model: Any, train_args: Any, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        self._layers.clear()
        self._layers.update(patch_experts(causal_lm(model), self._sparse, self._experts, self._adapters))
        return model, modifiable_args

    def prepare(self, trainer: Any) -> None:
        """The log goes first, so that the callbacks that print and report see what it adds."""
        trainer.callback_handler.callbacks.insert(0, self._log)
        self._is_logging = True

    def callbacks(self, model: Any, **kwargs: Any) -> list[Any]:
        return [] if self._is_logging else [self._log]

    def report(self) -> list[PatchRecord]:
        if self._experts.active and not self._experts.backend:  # compiled code notes none
            self._experts.backend = RAN.get("backend", "")
        self._adapters.backend = self._experts.backend
        return [self._experts, self._adapters] if self._adapters.patched or self._adapters.left else [self._experts]


AccelerationPlugin.register_plugin(
    MoePlugin, configuration_paths=["training.moe.megablocks", "training.moe.scattermoe"]
)
