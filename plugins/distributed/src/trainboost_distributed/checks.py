"""Refuses models and arguments that a layout can't serve, before any weights load."""

import os
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from trainboost import ConfigurationError
from trainboost_distributed.layout import ParallelLayout
from trainboost_distributed.patches.blocks import find_blocks
from trainboost_distributed.patches.experts import find_expert_modules
from trainboost_distributed.patches.pipeline import BALANCING_LOSS
from trainboost_distributed.patches.shards import full_precision_modules
from trainboost_distributed.patches.stage import pipeline_modules
from trainboost_distributed.ranks import count_ranks
from trainboost_kit.contracts.trainers import trl_method
from trainboost_kit.models.classifiers import is_classifier

if TYPE_CHECKING:
    from peft import PeftConfig


# Other optimizers use statistics of a whole tensor or its blocks, which sharding would change.
_ELEMENTWISE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
SPLITS_ONLY_SUPERVISED = "'{key}' serves only supervised tuning of a language model. Use 'ddp' or 'fsdp'."


def check_model(layout: ParallelLayout, model: PreTrainedModel) -> None:
    layout.check_ranks(count_ranks())
    if layout.tp_degree > 1:
        find_blocks(model, layout.tp_degree)
    if layout.stages > 1:
        pipeline_modules(model, layout.stages)
    if layout.ep_degree > 1:
        find_expert_modules(model, layout.ep_degree)
    if layout.fsdp:
        full_precision_modules(model, layout.fsdp)


def other_engine(args: TrainingArguments) -> str | None:
    """The name of the trainer's own sharding engine, if one is on."""
    for name in ("fsdp", "deepspeed", "parallelism_config"):
        if getattr(args, name, None) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            return name
    return None


def check_arguments(
    layout: ParallelLayout, config: PreTrainedConfig, args: TrainingArguments, peft_config: "PeftConfig | None"
) -> None:
    layout.check_ranks(count_ranks())
    if args is None:
        return
    if args.world_size != count_ranks():
        raise ConfigurationError(
            f"{count_ranks()} ranks are running, but the trainer sees one, and would train separate copies. "
            "On a CPU, set use_cpu=True in its arguments."
        )
    if engine := other_engine(args):
        raise ConfigurationError(f"The 'distributed' sections take the place of the trainer's {engine}. Keep one.")
    if args.save_on_each_node:
        raise ConfigurationError("Each rank writes its part of a checkpoint to one folder. Unset save_on_each_node.")
    if layout.splits and (trl_method(args) not in (None, "sft") or is_classifier(config)):
        raise ConfigurationError(SPLITS_ONLY_SUPERVISED.format(key=layout.sharded_by))
    if key := layout.sharded_by:
        for name, is_used in _unsupported(layout, args, peft_config).items():
            if is_used:
                raise ConfigurationError(f"'{key}' doesn't work with {name}. Drop that, or use 'ddp' alone.")
    if layout.stages > 1:
        _check_pipeline(config.get_text_config(), args)


def _unsupported(layout: ParallelLayout, args: TrainingArguments, peft_config: "PeftConfig | None") -> dict[str, Any]:
    """The features that a sharded model rules out, each with whether this job uses it."""
    optimizer = getattr(args.optim, "value", args.optim)
    init = getattr(peft_config, "init_lora_weights", True)
    return {
        f"optim={optimizer}, since only {', '.join(_ELEMENTWISE_OPTIMIZERS)} work on sharded tensors": (
            optimizer not in _ELEMENTWISE_OPTIMIZERS
        ),
        "adapters other than LoRA": peft_config is not None and peft_config.peft_type != "LORA",
        "trainable_token_indices, which --add_tokens sets": (
            getattr(peft_config, "trainable_token_indices", None) and (layout.tp_degree > 1 or layout.stages > 1)
        ),
        "use_dora": getattr(peft_config, "use_dora", False),
        f"init_lora_weights={init}": init not in (True, False, "gaussian"),
        "load_best_model_at_end under save_only_model": args.load_best_model_at_end and args.save_only_model,
        "fp16, whose loss scale would differ from rank to rank (bf16 works)": args.fp16 and layout.splits,
        **{
            name: getattr(args, name, False)
            for name in (
                "torch_compile",
                "auto_find_batch_size",
                "bf16_full_eval",
                "fp16_full_eval",
                "use_liger_kernel",
                # These read the weights whole, and outside a forward pass.
                "sync_ref_model",
                "use_vllm",
                "use_transformers_continuous_batching",
                "cast_lm_head_to_fp32",
            )
        },
    }


def _check_pipeline(config: PreTrainedConfig, args: TrainingArguments) -> None:
    weight = getattr(args, "router_aux_loss_coef", 0.0)
    weight = getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight
    if getattr(config, "output_router_logits", False) or (hasattr(config, "output_router_logits") and weight):
        raise ConfigurationError(BALANCING_LOSS)
    unsupported = {
        "loss_type=dft": getattr(args, "loss_type", None) == "dft",
        "label_smoothing_factor": args.label_smoothing_factor,
        "average_tokens_across_devices=False": not args.average_tokens_across_devices,
        "use_reentrant": (args.activation_checkpointing_kwargs or {}).get("use_reentrant"),
        "activation_offloading": getattr(args, "activation_offloading", False),
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise ConfigurationError(f"'pipeline_parallel' doesn't work with {name}. Drop that, or use 'fsdp'.")
