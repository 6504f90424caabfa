"""Chooses a model's class, and opens it. Every command and plugin that loads a model comes through here."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from trainboost.errors import ConfigurationError, UnsupportedModelError
from trainboost_kit.contracts.deferred import deferring
from trainboost_kit.models.classifiers import head_modules, is_classifier, missing_pooler
from trainboost_kit.models.files import (
    hub_arguments,
    is_gguf,
    quantization_of,
    read_config,
    require_all_weights,
    without_hub_kernels,
)
from trainboost_kit.models.generation import read_generation_config


def model_class(config: PreTrainedConfig | None, as_saved: bool = False) -> Any:
    """The class that opens a checkpoint: its language model, or if `as_saved` all of it, with any vision tower."""
    if config is not None and is_classifier(config):
        return getattr(transformers, config.architectures[0], AutoModelForSequenceClassification)
    if config is None or not (as_saved or _has_no_causal_lm(config)):
        return AutoModelForCausalLM
    if saved := getattr(transformers, (config.architectures or [""])[0], None):
        return saved
    is_remote_vision = AutoModelForImageTextToText.__name__ in (getattr(config, "auto_map", None) or ())
    return AutoModelForImageTextToText if is_remote_vision else AutoModelForCausalLM


def _has_no_causal_lm(config: PreTrainedConfig) -> bool:
    is_named = (config.architectures or [""])[0].endswith("ForCausalLM")
    is_decoder = is_named or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_decoder and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def require_language_model(name: str, config: PreTrainedConfig) -> None:
    """transformers has causal classes for some other models, which would load and give nonsense."""
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if config.is_encoder_decoder or (type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_causal):
        kind = "encoder-decoder" if config.is_encoder_decoder else "encoder"
        raise UnsupportedModelError(
            f"{name} is an {kind} model, and this needs a causal language model, which has only a decoder. Use one."
        )


def skeleton(
    config: PreTrainedConfig, trust_remote_code: bool | None = None, as_saved: bool = False
) -> PreTrainedModel:
    """The model on the meta device, with no weights, and with its own copy of `config`."""
    kind, config = model_class(config, as_saved), deepcopy(config)
    with torch.device("meta"):
        if issubclass(kind, PreTrainedModel):
            return kind(config)
        return kind.from_config(config, trust_remote_code=trust_remote_code)


def take_config(name: str, arguments: dict[str, Any]) -> PreTrainedConfig:
    """A private copy of the model's config. Keys of `arguments` that are config fields move into it."""
    config = arguments.pop("config", None) or name
    if not isinstance(config, PreTrainedConfig):
        trusted = arguments.get("trust_remote_code")
        config = read_config(config, trust_remote_code=trusted, **hub_arguments(arguments))
    config = deepcopy(config)
    for key in arguments.keys() - {"dtype", "quantization_config"}:
        if hasattr(config, key):
            setattr(config, key, arguments.pop(key))
    return config


def load_model(name: str, **arguments: Any) -> PreTrainedModel:
    """`from_pretrained`, from safetensors and without Hub kernels unless `arguments` ask for them.

    This is the framework's default loader. With `open_weights` among the arguments, the weights stay on disk.
    With `as_saved=True`, the class is the one that the checkpoint names.
    """
    if is_gguf(name):
        raise UnsupportedModelError(f"{name} is a GGUF file, which needs the section 'peft.quantization.prequantized'.")
    if "open_weights" in arguments:
        return load_deferred(name, **arguments)
    given = arguments.get("config")
    is_whole = arguments.pop("as_saved", False) or (isinstance(given, PreTrainedConfig) and is_classifier(given))
    config = take_config(name, dict(arguments)) if is_whole or isinstance(given, PreTrainedConfig) else None
    options = {"use_safetensors": True, **without_hub_kernels(arguments), "output_loading_info": True}
    model, info = model_class(config, is_whole).from_pretrained(name, **options)
    return (model, info) if arguments.get("output_loading_info") else checked(name, model, info)


def checked(name: str, model: PreTrainedModel, loading_info: Mapping[str, Any]) -> PreTrainedModel:
    """Raise if a weight is missing, other than a classifier's new ones. `new_modules` then names those."""
    model.new_modules = [*head_modules(model), *missing_pooler(model, loading_info)]
    require_all_weights(name, loading_info, model.new_modules)
    return model


def load_deferred(
    name: str, *, open_weights: Callable[[str | None], Mapping[str, Tensor]], **arguments: Any
) -> PreTrainedModel:
    """`from_pretrained`, on the tensors that `open_weights` gives."""
    config, hub = take_config(name, arguments), hub_arguments(arguments)
    tensors = open_weights(getattr(config, "transformers_weights", None))
    _refuse_unknown_quantization(name, config, arguments, tensors)
    # The Auto class finds the model's class and config, but takes no state dict.
    empty = skeleton(config, arguments.get("trust_remote_code"), arguments.pop("as_saved", False))
    if type(empty.config) is not type(config):  # the text model of a checkpoint that holds more
        whole, config = config, config.get_text_config()
        vars(config).update({key: vars(whole)[key] for key in ("quantization_config", "dtype") if vars(whole).get(key)})
    wants_info = arguments.pop("output_loading_info", False)
    arguments["generation_config"] = arguments.get("generation_config") or read_generation_config(name, **hub)
    with deferring(name, tensors):
        model, info = type(empty).from_pretrained(
            None, config=config, state_dict=dict(tensors), output_loading_info=True, **without_hub_kernels(arguments)
        )
    require_all_weights(name, info, head_modules(model))
    model.name_or_path = model.config.name_or_path = str(name)
    return (model, info) if wants_info else model


def _refuse_unknown_quantization(
    name: str, config: PreTrainedConfig, arguments: Mapping[str, Any], tensors: Mapping[str, Tensor]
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
