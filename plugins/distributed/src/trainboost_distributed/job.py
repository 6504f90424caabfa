"""One distributed job, which the sections' plugins share: from the load, through the trainer, to its checkpoints."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, Trainer, TrainerCallback

from trainboost import ConfigurationError, PatchRecord
from trainboost_distributed import checks, loading, ranks
from trainboost_distributed.layout import ParallelLayout
from trainboost_distributed.parallelize import parallelize
from trainboost_distributed.saving.checkpoints import Checkpoints
from trainboost_distributed.shard_specs import shard_specs_of
from trainboost_kit.contracts.head import Model, causal_lm, trainer_forward
from trainboost_kit.models.files import quantization_of
from trainboost_kit.models.loading import skeleton, take_config

if TYPE_CHECKING:
    from peft import PeftConfig


_RECORDS = ("buckets", "shards", "blocks", "vocabulary", "1f1b", "dispatch", "checkpoints")
_GATHERING = "_trainboost_gathering"
SPLITS_QUANTIZED = "'{key}' can't split quantised weights. Use 'ddp' or 'fsdp', or dense weights."


class DistributedJob(TrainerCallback):
    def __init__(self, layout: ParallelLayout, has_multipack: bool, is_quantized: bool) -> None:
        self.layout = layout
        self.records = {name: PatchRecord(name) for name in _RECORDS}
        self._has_multipack, self._is_quantized = has_multipack, is_quantized
        self._loads_sharded = self._is_prepared = False

    @property
    def _is_optional(self) -> bool:
        """Whether the sections ask only for plain DDP, which the trainer does by itself."""
        return not self.layout.sharded_by and not (self.layout.ddp and self.layout.ddp.model_fields_set)

    def loader_arguments(self, model_path: str, arguments: dict[str, Any]) -> dict[str, Any]:
        config = take_config(model_path, dict(arguments))
        if self._is_quantized or arguments.get("quantization_config") or quantization_of(config):
            self._refuse_split_quantization()
            return {**arguments, "device_map": {"": "cpu"}}  # packed; each layer goes to the device as it is sharded
        model = skeleton(config, arguments.get("trust_remote_code"), arguments.get("as_saved", False))
        checks.check_model(self.layout, model)
        self._loads_sharded = bool(self.layout.sharded_by) and ranks.count_ranks() > 1
        if not self._loads_sharded:
            return arguments
        ranks.join()
        return loading.sharded_load_arguments(model, arguments)

    def place(self, model: Any) -> None:
        if self._loads_sharded:
            vars(model)[_GATHERING] = loading.GatherOnUse(model)
        self.guard(model)

    def check_job(self, config: PreTrainedConfig, args: Any, peft_config: "PeftConfig | None") -> None:
        if not (self._is_optional and checks.other_engine(args)):
            checks.check_arguments(self.layout, config, args, peft_config)

    def check_model(self, model: Model) -> None:
        if getattr(model, "is_quantized", False):
            self._refuse_split_quantization()
        checks.check_model(self.layout, causal_lm(model))

    def guard(self, model: Model) -> None:
        """Refuse to train without `prepare`, since the run would silently be plain DDP."""

        def before_forward(model: Model, args: Any) -> None:
            if model.training and torch.is_grad_enabled():
                self.on_train_begin()

        if not self._is_optional:
            model.register_forward_pre_hook(before_forward)

    def keep_on_host(self, model: Model) -> None:
        """Stop the trainer's constructor from moving the whole model to the device before `prepare` shards it."""
        fsdp, inner = self.layout.fsdp, causal_lm(model)

        def unless_moving(change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
            return type(inner)._apply(inner, change, recurse) if change(torch.empty(0, device="cpu")).is_cpu else inner

        if fsdp and (fsdp.cpu_offload or getattr(model, "is_quantized", False)):
            vars(inner)["_apply"] = unless_moving

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not (self._is_prepared or self._is_optional):
            raise ConfigurationError("The 'distributed' sections apply to a trainer. Call framework.prepare(trainer).")

    def prepare(self, trainer: Trainer) -> None:
        if self._is_optional and (engine := checks.other_engine(trainer.args)):
            self.records["buckets"].left[""] = f"the trainer's {engine} is on"
            return
        self._check_trainer(trainer)
        ranks.join(trainer.args.device)
        if (section := self.layout.fsdp or self.layout.ddp) and section.reduce_dtype:
            ranks.check_reducible(section.reduce_dtype, trainer.args.device)
        if gathering := vars(causal_lm(trainer.model)).pop(_GATHERING, None):
            gathering.end()
        vars(causal_lm(trainer.model)).pop("_apply", None)
        specs = parallelize(trainer, self.layout, self.records)
        Checkpoints(trainer, specs, self.layout, self._has_multipack, self.records["checkpoints"])
        self._is_prepared = True

    def _check_trainer(self, trainer: Trainer) -> None:
        model = trainer.model
        if shard_specs_of(model) is not None:
            raise ConfigurationError("This model is laid out for a trainer already. Load it again for another.")
        self.check_job(model.config, trainer.args, getattr(model, "active_peft_config", None))
        self.check_model(model)
        if self.layout.sharded_by and trainer.optimizer is not None:
            raise ConfigurationError(
                f"'{self.layout.sharded_by}' replaces the parameters, so the trainer must make the optimizer itself. "
                "Pass optimizer_cls_and_kwargs in place of optimizers."
            )
        is_sft = any(kind.__name__ == "SFTTrainer" for kind in type(trainer).__mro__)
        if self.layout.splits and trainer_forward(causal_lm(model)) and not is_sft:
            raise ConfigurationError(
                f"'{self.layout.sharded_by}' serves Trainer and SFTTrainer, not {type(trainer).__name__}. Use 'fsdp'."
            )

    def _refuse_split_quantization(self) -> None:
        for key in self.layout.splits:
            raise ConfigurationError(SPLITS_QUANTIZED.format(key=key))
