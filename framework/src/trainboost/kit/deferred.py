"""Where the plugin that leaves weights on disk meets whatever loads the model.

That plugin adds `open_weights` to the loader's arguments. It takes the name of the weights file or index, if that is
not the usual one, and gives the checkpoint's tensors, unread. transformers then renames, joins and ties them as ever.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from trainboost.errors import ConfigurationError, UnsupportedModelError
from trainboost.kit.structure import skeleton
from trainboost.model_files import REDOWNLOAD, hub_arguments, quantization_of, without_hub_kernels

_LOADING: ContextVar[tuple[str, Mapping[str, Tensor]] | None] = ContextVar("deferred tensors", default=None)


class DeferredTensor(Tensor):
    """A frozen tensor with no memory. PyTorch's ops read its values; a kernel must call `contiguous()` to get them."""


def deferred_tensors() -> Mapping[str, Tensor] | None:
    """The checkpoint's tensors by their names on disk, while `load_deferred` runs."""
    return loading[1] if (loading := _LOADING.get()) else None


def name_of(model: Any) -> str:
    """Where a model that is being loaded comes from. transformers doesn't know, if it was given the tensors."""
    return loading[0] if (loading := _LOADING.get()) else model.name_or_path


def take_config(name: str, arguments: dict[str, Any]) -> Any:
    """A config of the load's own. Whatever `arguments` say of it moves into it."""
    config = arguments.pop("config", None) or name
    if not isinstance(config, PreTrainedConfig):
        trusted = arguments.get("trust_remote_code")
        config = AutoConfig.from_pretrained(config, trust_remote_code=trusted, **hub_arguments(arguments))
    config = deepcopy(config)
    for key in arguments.keys() - {"dtype", "quantization_config"}:
        if hasattr(config, key):
            setattr(config, key, arguments.pop(key))
    return config


def load_deferred(name: str, *, open_weights: Callable[[str | None], Mapping[str, Tensor]], **arguments: Any) -> Any:
    """`from_pretrained`, on the tensors that `open_weights` gives."""
    config, hub = take_config(name, arguments), hub_arguments(arguments)
    tensors = open_weights(getattr(config, "transformers_weights", None))
    _refuse_unknown_quantization(name, config, arguments, tensors)
    # The Auto class finds the model's class and config, but takes no state dict.
    empty = skeleton(deepcopy(config), arguments.get("trust_remote_code"))
    if type(empty.config) is not type(config):  # the text model of a checkpoint that holds more
        whole, config = config, config.get_text_config()
        vars(config).update({key: vars(whole)[key] for key in ("quantization_config", "dtype") if vars(whole).get(key)})
    wants_info = arguments.pop("output_loading_info", False)
    arguments["generation_config"] = arguments.get("generation_config") or _generation_config(name, hub)
    token = _LOADING.set((name, tensors))
    try:
        model, info = type(empty).from_pretrained(
            None, config=config, state_dict=dict(tensors), output_loading_info=True, **without_hub_kernels(arguments)
        )
    finally:
        _LOADING.reset(token)
    if missing := sorted(info["missing_keys"]):
        raise UnsupportedModelError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. {REDOWNLOAD}")
    model.name_or_path = model.config.name_or_path = str(name)
    return (model, info) if wants_info else model


def _generation_config(name: str, hub: Mapping[str, Any]) -> Any:
    try:
        return GenerationConfig.from_pretrained(name, **hub)
    except OSError:  # the file is optional
        return None


def _refuse_unknown_quantization(
    name: str, config: Any, arguments: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    if arguments.get("quantization_config") is not None:
        raise ConfigurationError(
            "Streamed weights can't be quantised as they load. Stream the dense checkpoint, or a quantised one, "
            "such as `trainboost quantize` makes."
        )
    stated = quantization_of(config)
    method = stated.get("quant_method", "")
    if (stated or any(key.endswith(".qweight") for key in tensors)) and not method.startswith("trainboost"):
        raise UnsupportedModelError(
            f"{name} is quantised{f' with {method}' if method else ''}. Only GPTQ and 4-bit bitsandbytes checkpoints "
            "stream, and they need the section 'peft.quantization.auto_gptq' or 'peft.quantization.bitsandbytes'."
        )
