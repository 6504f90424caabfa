"""Options and hooks."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import PositiveInt
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord
from trainboost.options import Options
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect, is_provided
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.contracts.trainers import frozen_models, generates
from trainboost_kit.host.buffers import POOL_CALLBACK, pool_buffers
from trainboost_kit.models.per_model import PerModel
from trainboost_kit.outputs.stock_loss import trust_stock_loss
from trainboost_kit.patching.plugin import PatchingPlugin, not_a_text_model
from trainboost_padding_free.merging.merger import merge_microbatches
from trainboost_padding_free.multipack import install_multipack
from trainboost_padding_free.native import LIBRARY
from trainboost_padding_free.patches.grouping import has_groups_to_keep, keep_groups_together
from trainboost_padding_free.patches.patcher import Unpadder, unpads
from trainboost_padding_free.patches.rollouts import GeneratePatch
from trainboost_padding_free.patches.trainer_head import score_only_labels

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import Trainer


_NEEDS_UNPADDING = (
    "multipack's batches have many rows, so their padding would overrun its budget. Add the section "
    "'training.attention.padding_free', or remove multipack if that plugin leaves this model stock."
)


class PaddingFreeOptions(Options):
    method: Literal["huggingface"] = "huggingface"
    """The only method: transformers' own attention interface."""
    share_prefixes: bool = True
    """Compute once what several rows of a batch begin with."""
    share_under_dropout: bool = True
    """Let those rows share the prefix's dropout masks, if the loss sums over rows."""
    rollouts: bool = True
    """In `generate`, prefill each distinct prefix once, keep one copy of it, and drop finished rows."""
    merge_microbatches: bool = True
    """Run a step's microbatches together, and small evaluation batches too, as far as memory allows."""
    skip_zero_advantage: bool = True
    """Under GRPO and RLOO, run no backward for rows whose advantage is zero."""
    always_unpad: bool = False
    """Unpad even where your own code can see it: padded positions are then zero, and hooks get one flat row."""


class PaddingFreePlugin(PatchingPlugin):
    """No work on padding or repeated prefixes, and attention within each document."""

    options_class = PaddingFreeOptions
    library = LIBRARY
    reason_to_skip = staticmethod(not_a_text_model)
    provides = (Capability.UNPADDING,)
    memory_effects: tuple[str, ...] = (MemoryEffect.LEAN_ATTENTION,)

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        self._options = options = PaddingFreeOptions.parse(configurations)
        for_models = options.model_dump(exclude={"method", "merge_microbatches", "skip_zero_advantage"})
        self._unpadders = PerModel(partial(Unpadder, **for_models))
        self._merging, self._grouping = PatchRecord("merging"), PatchRecord("grouping")
        self._skipping = PatchRecord("skipped_backward")
        if options.share_prefixes:
            self.memory_effects += (MemoryEffect.SHARED_PREFIXES,)
        if options.merge_microbatches:
            self.memory_effects += (MemoryEffect.MERGED_PASSES,)
        self._stack_effects = set(self.memory_effects)

    @classmethod
    def on_by_default(cls, model_config: PreTrainedConfig) -> bool:
        return True

    @classmethod
    def backends(cls) -> dict[str, str]:
        flash = "ready, if it passes its first-use check" if torch.cuda.is_available() else "there is no GPU"
        return {"flash": flash, **super().backends()}

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        self._stack_effects = {effect for plugin in plugins for effect in plugin.memory_effects}

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        pool_buffers(causal_lm(model))
        self._unpadders[model].apply(model, _splits_sequences(train_args))
        self._unpadders[model].shared_masks.note_arguments(train_args)
        return model, modifiable_args

    def prepare(self, trainer: "Trainer") -> None:
        for model in frozen_models(trainer):
            if not self.reason_to_skip(model):
                self._unpadders[model].apply(model, _splits_sequences(trainer.args))
            if unpads(model):
                score_only_labels(model)
        trust_stock_loss(trainer)
        self._unpadders[trainer.model].prepare(trainer)
        if generates(trainer.args) and isinstance(rollouts := causal_lm(trainer.model).generate, GeneratePatch):
            rollouts.prepare(trainer)
        if unpads(trainer.model):
            merges = self._options.merge_microbatches
            if self._options.share_prefixes and has_groups_to_keep(trainer.args, merges):
                keep_groups_together(trainer, self._grouping)
            skipping = self._skipping if self._options.skip_zero_advantage else None
            merge_microbatches(trainer, self._stack_effects, self._merging if merges else None, skipping)

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [*super().callbacks(model, **kwargs), POOL_CALLBACK]

    def report(self) -> list[PatchRecord]:
        """Merging, skipping and grouping appear only if the job had any use for them."""
        records = [record for unpadder in self._unpadders for record in unpadder.records()]
        records += [self._merging] if self._merging.calls or self._merging.fallbacks else []
        records += [self._skipping] if self._skipping.rows else []
        return [*records, self._grouping] if self._grouping.patched or self._grouping.left else records


class MultipackOptions(Options):
    max_tokens: PositiveInt | None = None
    """Tokens in a batch, on each device. By default, what an ordinary batch holds on average."""
    num_processes: PositiveInt | None = None
    """For fms-acceleration's files; it has no effect, because lengths are read straight from Arrow."""


class MultipackPlugin(AccelerationPlugin):
    """Token-budget batches, balanced across ranks. It changes the batches, so it is never on by default."""

    options_class = MultipackOptions
    provides = (Capability.TOKEN_BUDGET_BATCHES,)
    requires_augmentation = True

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        self._max_tokens = MultipackOptions.parse(configurations).max_tokens
        self._guard, self._has_unpadding = _PrepareGuard(), False

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        self._has_unpadding = is_provided(Capability.UNPADDING, plugins)

    def check_job(
        self, model_config: PreTrainedConfig, train_args: TrainingArguments | None, peft_config: "PeftConfig | None"
    ) -> None:
        is_flat = getattr(train_args, "padding_free", False) or getattr(train_args, "packing", False)
        if train_args is not None and not (self._has_unpadding or is_flat):
            raise ConfigurationError(_NEEDS_UNPADDING)
        if getattr(train_args, "train_sampling_strategy", "random") != "random":
            raise ConfigurationError("multipack chooses the batches itself. Unset train_sampling_strategy.")

    def augmentation(
        self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        model.register_forward_pre_hook(self._guard.before_forward)
        return model, modifiable_args

    def prepare(self, trainer: "Trainer") -> None:
        if not (unpads(trainer.model) or getattr(trainer, "padding_free", False)):
            raise ConfigurationError(_NEEDS_UNPADDING)
        install_multipack(trainer, self._max_tokens)
        self._guard.record.patched = ["train_dataloader"]

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [self._guard]

    def report(self) -> list[PatchRecord]:
        return [self._guard.record]


class _PrepareGuard(TrainerCallback):
    """Refuses to train without `prepare`, since the run would silently use ordinary batches."""

    def __init__(self) -> None:
        self.record = PatchRecord("multipack")

    def before_forward(self, model: Model, args: Any) -> None:
        if model.training and torch.is_grad_enabled():
            self.on_train_begin()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self.record.patched:
            raise ConfigurationError("multipack must give the trainer its sampler. Call framework.prepare(trainer).")

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.record.calls += 1


def _splits_sequences(train_args: TrainingArguments | None) -> bool:
    """Context and sequence parallelism hand each rank a slice of every row, through the stock attention."""
    parallelism = getattr(train_args, "parallelism_config", None)
    sizes = [getattr(parallelism, f"{kind}_size", None) or 1 for kind in ("cp", "sp")]
    sizes += [int(os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", "1")) for kind in ("CP", "SP")]
    return max(sizes) > 1


AccelerationPlugin.register_plugin(PaddingFreePlugin, configuration_paths=["training.attention.padding_free"])
AccelerationPlugin.register_plugin(MultipackPlugin, configuration_paths=["training.dataloader.multipack"])
