"""When a trainer's microbatches must each run alone, whatever their rows."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainboost_kit.compat.hooks import has_gradient_hook
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.trl_methods import LOSS, PREPARE_INPUTS, SCORES
from trainboost_kit.contracts.trainers import KNOWN_CALLS, trl_method
from trainboost_kit.patching.watchers import find_watched, is_user_code, origins
from trainboost_padding_free.merging.calls import Interceptor, is_compiled
from trainboost_padding_free.patches.checks import text_model

_SHARED_METHODS = "compute_loss", LOSS, SCORES, PREPARE_INPUTS, "label_smoother"


def training_refusal(trainer: Any, interceptors: Sequence[Interceptor]) -> str | None:
    wrapper = trainer.model_wrapped
    if trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or vars(wrapper).get("static_graph"):
        return "the ranks expect gradients from every microbatch"
    if getattr(trainer.args, "activation_offloading", False):
        return "activation_offloading needs each backward to follow its own forward"
    if any(map(has_gradient_hook, trainer.model.parameters())):
        return "a parameter has a hook that gets each microbatch's gradient"
    if trainer.args.world_size > 1 and has_substep_callback(trainer):
        return "a callback of yours runs between microbatches, on several ranks"
    if trainer.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by each microbatch's length"
    return _refusal(trainer, interceptors, ("training_step",))


def evaluation_refusal(trainer: Any, interceptors: Sequence[Interceptor]) -> str | None:
    return _refusal(trainer, interceptors, ("prediction_step", "evaluation_loop"))


def has_substep_callback(trainer: Any) -> bool:
    return any(is_user_code(each.on_substep_end) for each in trainer.callback_handler.callbacks)


def _refusal(trainer: Any, interceptors: Sequence[Interceptor], methods: tuple[str, ...]) -> str | None:
    args, wrapper = trainer.args, trainer.model_wrapped
    if own := [name for name in (*methods, *_SHARED_METHODS) if is_user_code(getattr(trainer, name, None))]:
        return f"the trainer has a {own[0]} of your own"
    if callable(trainer.compute_loss_func):
        return "the trainer has a compute_loss_func"
    if trl_method(args) not in KNOWN_CALLS:
        return "the trainer's calls aren't known in advance"
    if trainer.is_deepspeed_enabled or args.n_gpu > 1:
        return "DeepSpeed or DataParallel is on"
    if not interceptors:
        return "the model can't run without padding"
    if not (wrapper is trainer.model or isinstance(wrapper, DistributedDataParallel) or is_compiled(wrapper)):
        return f"the model is inside a {type(wrapper).__name__}"
    return next(filter(None, map(_model_refusal, interceptors)), None)


def _model_refusal(interceptor: Interceptor) -> str | None:
    module, model, patch = interceptor.module, interceptor.model, interceptor.patch
    wrappers = [model if module is patch.module else module]
    for each in wrappers:  # such as PEFT's, down to the model itself
        wrappers += [] if each is model else each.children()
    if interceptor.problem:
        return interceptor.problem
    if any(isinstance(each, DistributedDataParallel) for each in wrappers):
        return "the model is compiled around DDP"
    if any(map(_has_own_call, (*wrappers, patch.module))):
        return "the model is compiled in place, or its ranks run each other's batches"
    if any(each.is_prompt_learning for each in getattr(module, "peft_config", {}).values()):
        return "the adapter puts a prompt before each row"
    if any(_is_tuner(each) and "forward" in vars(type(each)) for each in wrappers):
        return "the adapter has a forward of its own, which may add to the loss"
    needed = {"position_ids"} if patch.planner.is_classifier else {"position_ids", "logits_to_keep"}
    if missing := needed - inspect.signature(type(model).forward).parameters.keys():
        return f"the model's forward has no {min(missing)}"
    if patch.config.output_hidden_states:
        return "the model returns its hidden states"
    state = patch.readers.model_state()
    if state.derive(_keeps_batch_statistics):
        return "a layer takes statistics over its batch"
    if watcher := patch.watcher(state):
        return watcher.cause
    return "the model has a hook or forward of yours" if find_watched(wrappers) else None


def _keeps_batch_statistics(model: Any) -> bool:
    """As batch norms and the observers of quantisation-aware training do. A vision tower's never see text."""
    modules = text_model(model.base_model).modules()
    return any(hasattr(each, "running_mean") or type(each).__module__.startswith("torch.ao.") for each in modules)


def _is_tuner(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.")


def _has_own_call(module: nn.Module) -> bool:
    has_compiled_forward = not is_compiled(module) and any("dynamo" in name for name in origins(module.forward))
    return has_compiled_forward or getattr(module, CALL_OVERRIDE) is not None
