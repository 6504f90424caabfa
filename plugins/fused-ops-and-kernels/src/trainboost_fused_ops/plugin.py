"""Options and hooks."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from accelerate.state import AcceleratorState, is_initialized
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from trainboost import AccelerationPlugin, PatchRecord
from trainboost.options import Options
from trainboost_fused_ops.native import LIBRARY
from trainboost_fused_ops.patches import Patcher
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.trainers import frozen_models
from trainboost_kit.host.buffers import POOL_CALLBACK, pool_buffers
from trainboost_kit.kernels.tensors import is_emulated
from trainboost_kit.models.per_model import PerModel
from trainboost_kit.outputs.stock_loss import trust_stock_loss
from trainboost_kit.patching.emulation import avoid_emulation, install_gates
from trainboost_kit.patching.plugin import PatchingPlugin, not_a_text_model

_SPELLINGS = {"fast_rsm_layernorm": "fast_rms_layernorm"}  # as in some of fms-acceleration's sample files


class FusedOpsOptions(Options):
    fused_lora: bool = True
    """Add LoRA's update straight into the base layer's output."""
    fast_loss: bool | Literal["fused_ce_liger"] = True
    """Take the loss on labelled rows only, with no full logits."""
    fast_rms_layernorm: bool = True
    """Fuse RMSNorm, and rebuild its output in backward instead of storing it."""
    fast_rope_embeddings: bool = True
    """Fuse the rotary position embedding."""
    fast_mlp: bool = True
    """Fuse SwiGLU and GeGLU, and rebuild the gated product in backward instead of storing it."""
    fast_recurrent: bool = True
    """Run the gated delta rule, Mamba-2's scan, short convolutions and gated norms on our kernels."""
    base_layer: Literal["auto_gptq", "bitsandbytes"] | None = None
    """For fms-acceleration's files; it has no effect, because fused LoRA takes any base layer."""


class FusedOpsPlugin(PatchingPlugin):
    """Fused norm, RoPE, gated MLP, recurrent layers, LoRA and LM-head loss."""

    options_class = FusedOpsOptions
    library = LIBRARY
    provides = (Capability.CPU_BFLOAT16,)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = FusedOpsOptions.parse({_SPELLINGS.get(key, key): value for key, value in configurations.items()})
        switches = {
            "rms_norm": options.fast_rms_layernorm,
            "rope": options.fast_rope_embeddings,
            "gated_mlp": options.fast_mlp,
            "recurrent": options.fast_recurrent,
            "gated_norm": options.fast_recurrent,
            "lora": options.fused_lora,
            "lean_linear": options.fast_rms_layernorm or options.fast_mlp,
            "lm_head": options.fast_loss,
        }
        self._patchers = PerModel(partial(Patcher, {name for name, on in switches.items() if on}))
        effects = {
            MemoryEffect.LEAN_LAYERS: options.fast_rms_layernorm and options.fast_mlp and options.fused_lora,
            MemoryEffect.CHUNKED_HEAD: options.fast_loss,
        }
        self.memory_effects = {effect for effect, on in effects.items() if on}

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        return True

    def reason_to_skip(self, model: Any) -> str | None:
        """Any other transformers model, such as Whisper, gains only where torch would emulate its products."""
        reason = not_a_text_model(model)
        if reason is None or not isinstance(causal_lm(model), PreTrainedModel):
            return reason
        will_autocast = is_initialized() and AcceleratorState().mixed_precision == "bf16"
        return None if is_emulated(torch.bfloat16 if will_autocast else model.dtype, model.device) else reason

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        pool_buffers(causal_lm(model))
        # The trainer installs the adapters, so that they start exactly as in a stock run. The callback patches them.
        self._patch(model, train_args, adapters_to_come=bool(modifiable_args) and modifiable_args[0] is not None)
        return model, modifiable_args

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [_PatchAdapters(self._patchers), POOL_CALLBACK]

    def prepare(self, trainer: Trainer) -> None:
        for model in (trainer.model, *frozen_models(trainer)):
            if not self.reason_to_skip(model):
                self._patch(model, trainer.args)
        _avoid_emulation_in(trainer)
        trust_stock_loss(trainer)
        self._patchers[trainer.model].prepare(trainer)

    def report(self) -> list[PatchRecord]:
        return [record for patcher in self._patchers for record in patcher.records()]

    def _patch(self, model: Model, train_args: TrainingArguments | None, adapters_to_come: bool = False) -> None:
        patcher = self._patchers[model]
        patcher.apply(model, adapters_to_come)
        if getattr(train_args, "device", model.device).type in ("cpu", "meta"):
            patcher.apply_for_cpu(model)


def _avoid_emulation_in(trainer: Trainer) -> None:
    args = trainer.args
    if is_emulated(torch.bfloat16 if args.bf16 else trainer.model.dtype, args.device):
        install_gates()  # the model's own hook runs before accelerate turns autocast on
        if args.torch_compile:  # a compiled model's hooks can't open a scope
            for name in ("train", "evaluate", "predict"):
                setattr(trainer, name, avoid_emulation()(getattr(trainer, name)))


class _PatchAdapters(TrainerCallback):
    def __init__(self, patchers: PerModel[Patcher]) -> None:
        self._patchers = patchers

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, model: Model, **kwargs: Any
    ) -> None:
        self._patchers[model].apply(model)
        self._patchers[model].note_job_fallbacks(model, args)


AccelerationPlugin.register_plugin(
    FusedOpsPlugin, configuration_paths=["training.fused_ops_and_kernels", "peft.quantization.fused_ops_and_kernels"]
)
