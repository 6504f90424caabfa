"""The private names of transformers' models and configs. Importing this imports no library."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

LOSS_FUNCTION = "_loss_function"
"""The model's attribute behind `loss_function`."""
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
"""The layer's attribute that holds its checkpointing function."""


def attention_name(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    """Unlike the public setter, this checks nothing and leaves sub-configs alone."""
    config._attn_implementation_internal = name


def experts_name(config: PreTrainedConfig) -> str:
    return config._experts_implementation


def set_experts_name(config: PreTrainedConfig, name: str) -> None:
    config._experts_implementation_internal = name


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


def is_expert_parallel(experts: Any) -> bool:
    return getattr(experts, "_is_expert_parallel", False)


def is_stateful(model: PreTrainedModel) -> bool:
    """Only older versions mark such models."""
    return getattr(model, "_is_stateful", False)


def supports_sdpa(model: PreTrainedModel) -> bool:
    return getattr(model, "_supports_sdpa", False)


def has_own_adapter(model: PreTrainedModel) -> bool:
    """Whether transformers holds an adapter itself, with no `PeftModel`. `save_pretrained` then saves only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def enable_checkpointing(model: PreTrainedModel, function: Callable[..., Any]) -> None:
    """Without the public method's hook on the embeddings."""
    model._set_gradient_checkpointing(True, function)


def ignore_key(model: PreTrainedModel, pattern: str) -> None:
    """transformers will neither load nor report the checkpoint's keys that match."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), pattern}


def tie_by(model: PreTrainedModel, keys: dict[str, str] | None) -> None:
    """Name the parameters that `tie_weights` shares. With None, they are the class's own again."""
    vars(model).pop("_tied_weights_keys", None)
    if keys is not None:
        model._tied_weights_keys = keys
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def drop_conversions(model: PreTrainedModel, matches: Callable[[Any], bool]) -> None:
    """Of the load's weight conversions, which saving would try to undo."""
    model._weight_conversions = [each for each in model._weight_conversions if not matches(each)]


def unmark_quantized(config: PreTrainedConfig) -> None:
    vars(config).pop("_is_quantized", None)


def unmark_distributed(model: PreTrainedModel) -> None:
    """The trainer would take these to mean that transformers runs the layout."""
    for name in ("_device_mesh", "_fsdp_size", "_is_distributed_loading_by_transformers", "_mesh_manager", "_tp_size"):
        vars(model).pop(name, None)


def mark_sharded(model: PreTrainedModel) -> None:
    """With this mark, `generate` keeps the ranks in step."""
    model._is_fsdp_managed_module = True


def find_file(name: str, filename: str, **hub: Any) -> str | None:
    """In a folder or a hub repository, if it is there."""
    from transformers.utils import cached_file

    return cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **hub)


def count_picture_tokens(processor: Any, height: int, width: int) -> int:
    """Most processors can tell without the picture."""
    with suppress(AttributeError, KeyError, TypeError):
        return int(processor._get_num_multimodal_tokens(image_sizes=[[height, width]])["num_image_tokens"][0])
    from PIL import Image

    blank, token = Image.new("RGB", (width, height)), getattr(processor, "boi_token", processor.image_token)
    return len(processor(images=[[blank]], text=[token], add_special_tokens=False)["input_ids"][0])
