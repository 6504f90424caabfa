"""Builds an unmodified trainer, as any host of the framework would."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import get_peft_model
from transformers import PreTrainedModel, Trainer

from trainboost import AccelerationFramework, ConfigurationError
from trainboost.allocator import keep_freed_memory, return_freed_memory
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.loading import Inputs, gather_inputs, open_model, open_other_models, reference_options
from trainboost_cli.job.picture_trees import PictureTreeCollator
from trainboost_cli.job.precision import keeping_adapters_wide
from trainboost_cli.job.turn_trees import TurnTrees, uses_trees
from trainboost_cli.memory.fitting import choose_devices
from trainboost_cli.methods.method import Parts
from trainboost_cli.run import reference
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.host.buffers import POOL_CALLBACK, has_pool
from trainboost_kit.host.progress import phase
from trainboost_kit.models.adapters import load_tensors

ModelOpener = Callable[[Job, Inputs, bool], PreTrainedModel]


@phase("Preparing the trainer")
def build_trainer(
    job: Job, dense_twin: bool = False, inputs: Inputs | None = None, open_base: ModelOpener | None = None
) -> tuple[Trainer, AccelerationFramework | None]:
    """With `dense_twin`, the trainer is stock, on the weights that the plugins would load, dequantised."""
    inputs = inputs or gather_inputs(job, dense_twin)
    framework = None if dense_twin else inputs.framework
    if job.device_map is None:
        choose_devices(job, framework, inputs.config, None)
    reference.check_adapter(job)
    _tune_allocator(job, framework)
    options, model = reference_options(job), (open_base or open_model)(job, inputs, dense_twin)
    peft_config = job.peft_config()  # now that the load has shown which modules are new
    if framework and framework.requires_augmentation:
        model, (peft_config,) = framework.augmentation(model, job.args, modifiable_args=(peft_config,))
    if job.adapter:  # before the trainer, which may take the model as it is for its reference
        model, peft_config = get_peft_model(model, peft_config) if peft_config else model, None
        load_tensors(model, job.adapter.name, is_trainable=True)
        _expose_head_bias(model)
    splits, others = inputs.splits, open_other_models(job)
    rows = splits.train, splits.held_out_parts or splits.held_out
    parts = Parts(model, job.args, *rows, inputs.processor, peft_config, others, inputs.functions)
    try:
        with (
            reference.loading_reference(job, options),
            reference.copying_adapter(model),
            keeping_adapters_wide(job, framework),
        ):
            trainer = job.method.build(parts)
    except StopIteration:  # TRL looks at the first prepared row
        trainer = None
    if trainer is None or next(iter(trainer.train_dataset), None) is None:
        raise ConfigurationError("No row has a token to train on within --max_length. Raise it.")
    if job.has_pictures and uses_trees(job) and inputs.processor.chat_template:
        trainer.data_collator = PictureTreeCollator(trainer.data_collator, TurnTrees.of(job, trainer.processing_class))
    _expose_head_bias(trainer.model)
    reference.finish_adapter_copy(job, trainer)
    if trainer.is_model_parallel and not job.method.scores:
        _follow_split_head(trainer.model, job.args.device)
    if framework:
        framework.prepare(trainer)
        if POOL_CALLBACK not in trainer.callback_handler.callbacks:  # not every plugin brings it
            trainer.add_callback(POOL_CALLBACK)
    return trainer, framework


def _expose_head_bias(model: Model) -> None:
    """TRL's loss reads the head's `bias`, which PEFT's trainable-tokens wrapper hides."""
    if adapter := getattr(head := model.get_output_embeddings(), "token_adapter", None):
        vars(head)["bias"] = adapter.base_layer.bias


def _follow_split_head(model: Model, first: torch.device) -> None:
    """TRL's head launches on the current GPU and leaves its scores on the last. Its loss expects them on the first."""
    inner = causal_lm(model)
    last = inner.get_output_embeddings().weight.device

    def go_to_last(*unused: Any) -> None:
        torch.cuda.set_device(last)

    def return_to_first(module: Any, args: Any, output: Any) -> Any:
        if first.type == "cuda":
            torch.cuda.set_device(first)
        return send_to_device(output, first)

    if last.type == "cuda":
        inner.base_model.register_forward_hook(go_to_last)
    model.register_forward_hook(return_to_first, always_call=True)


def _tune_allocator(job: Job, framework: AccelerationFramework | None) -> None:
    if job.args.device.type != "cpu" or (job.allocator is None and (framework is None or has_pool())):
        return
    # Quantised or streamed weights together with recomputation suggest that memory is short.
    recomputes = job.args.activation_checkpointing or (framework and framework.provides(Capability.ACTIVATION_BUDGET))
    is_short_of_memory = framework is not None and framework.requires_adapters and recomputes
    choice = job.allocator or ("return" if is_short_of_memory else "keep")
    if choice == "keep":
        keep_freed_memory()
    elif choice == "return":
        return_freed_memory()
