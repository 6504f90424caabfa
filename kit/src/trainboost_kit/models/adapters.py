"""Fits a saved adapter to its base: the class, the vocabulary and every tensor."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainboost.errors import UnsupportedModelError
from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.loading import model_class, skeleton

if TYPE_CHECKING:
    from peft import PeftConfig

Shapes = Mapping[str, list[int]]
"""An adapter's tensors, by their names in the base model."""

_REPEATABLE_INITS = ("pissa", "olora")
_INITS_THAT_REWRITE_THE_BASE = (*_REPEATABLE_INITS, "corda", "loftq", "lora_ga")


def read_shapes(path: str) -> Shapes:
    with safe_open(path, "pt") as file:
        return {key.removeprefix("base_model.model."): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def rewrites_base(config: "PeftConfig | None") -> bool:
    """Whether its initialisation moves a part of the base's weights into the adapter."""
    start = getattr(config, "init_lora_weights", None)
    return isinstance(start, str) and start.lower().startswith(_INITS_THAT_REWRITE_THE_BASE)


def check_initialization(name: str, config: "PeftConfig") -> None:
    """PEFT repeats the initialisation on loading. That restores the base only if it needs no data or randomness."""
    if rewrites_base(config) and config.init_lora_weights.lower() not in _REPEATABLE_INITS:
        raise UnsupportedModelError(
            f"{name} began with init_lora_weights='{config.init_lora_weights}', which changed the base in a way that "
            "can't be repeated. Save it again with PEFT's path_initial_model_for_weight_conversion, or on that base."
        )


def needs_saved_class(config: PreTrainedConfig, shapes: Shapes | None, trust_remote_code: bool) -> bool:
    """Whether to load the checkpoint's own class: there is no text-only one, or the adapter's names fit it better."""
    whole, text = model_class(config, as_saved=True), model_class(config)
    if whole is text:
        return issubclass(whole, PreTrainedModel)
    if not shapes or config.get_text_config() is config:
        return False
    fits = [_count_matches(skeleton(config, trust_remote_code, as_saved), shapes) for as_saved in (False, True)]
    return fits[1] > fits[0]


def trained_vocabulary(model: PreTrainedModel, shapes: Shapes, config: "PeftConfig") -> int:
    """The vocabulary size that an adapter's tensors imply, for one that doesn't record it."""
    for end in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        name = next((name for name, module in model.named_modules() if module is end), None)
        axes = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0, "lora_embedding_A": 1}
        for part, axis in {**axes, "lora_B.weight": 0}.items():
            if (shape := shapes.get(f"{name}.{part}")) and shape[axis] != len(end.weight):
                return shape[axis]
    return max(len(model.get_input_embeddings().weight), max(trained_token_ids(config), default=0) + 1)


@torch.no_grad()
def resize_vocabulary(model: PreTrainedModel, rows: int) -> None:
    """New rows start as the mean of the others, so that none outscores the best old token and every load agrees."""
    unpack_ends(model)
    before = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for end in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for values in end.parameters():
            values[before:] = values[:before].mean(0, dtype=torch.float32)


def count_scores(shapes: Shapes) -> int:
    """The number of outputs of the classifier head in an adapter."""
    heads = [shape[0] for name, shape in shapes.items() if re.match(r"(score|classifier)\..*weight", name)]
    return min(heads, default=1)


def trained_token_ids(config: "PeftConfig") -> list[int]:
    """The tokens whose own rows of the embeddings or the head the adapter trains."""
    chosen = getattr(config, "trainable_token_indices", None) or []
    return sorted({token for each in (chosen.values() if isinstance(chosen, dict) else [chosen]) for token in each})


def changes_embeddings_or_head(config: "PeftConfig") -> bool:
    """Whether the adapter may wrap or train the embeddings or the LM head."""
    if config.is_prompt_learning or getattr(config, "trainable_token_indices", None):
        return True
    targets, ends = getattr(config, "target_modules", None) or (), ("model.embed_tokens", "lm_head")
    if isinstance(targets, str) and any(re.fullmatch(targets, end) for end in ends):
        return True
    named = [*(() if isinstance(targets, str) else targets), *(getattr(config, "modules_to_save", None) or ())]
    return any(end.endswith(name) for name in named for end in ends)


def load_tensors(model: Model, name: str, is_trainable: bool = False) -> None:
    """Load the adapter `name` into `model`'s, and raise on any mismatch. PEFT alone would silently skip those."""
    try:
        result = model.load_adapter(
            name, "default", is_trainable=is_trainable, torch_device="cpu", strict_adapter_check="ignore"
        )
    except KeyError as error:  # of a module that is saved whole
        raise _misfit(name, f"It lacks {error}") from None
    except RuntimeError as error:
        if not (found := re.search(r"size mismatch for (\S+):", str(error))):
            raise
        raise _misfit(name, f"Its {found[1]} has another shape") from None
    # With resized embeddings, PEFT saves a second copy of a head's trained tensors, under their names in memory.
    own = {key.replace(".default", "") for key, _ in model.named_parameters(remove_duplicate=False)}
    problems = {"It lacks": result.missing_keys, "The base has no place for": sorted({*result.unexpected_keys} - own)}
    if told := [f"{what} {len(keys)} tensors, such as {keys[0]}" for what, keys in problems.items() if keys]:
        raise _misfit(name, ". ".join(told))


def _misfit(name: str, problem: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The adapter {name} doesn't fit its base. {problem}. "
        "Check that it is complete, and that it was trained on this model as a causal language model."
    )


def _count_matches(model: nn.Module, shapes: Shapes) -> int:
    """How many of the modules that lead to the adapter's tensors the model has."""
    paths = {".".join(parts[:end]) for parts in (key.split(".") for key in shapes) for end in range(1, len(parts))}
    return len(paths & {name for name, _ in model.named_modules()})
