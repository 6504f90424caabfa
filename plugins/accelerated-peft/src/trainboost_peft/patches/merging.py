"""Folds adapters into dense weights."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from transformers import PreTrainedModel

from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.adapters import load_tensors
from trainboost_kit.models.saved import cast_weights
from trainboost_kit.models.structure import decoder_layers
from trainboost_kit.models.towers import rejoin
from trainboost_peft.patches.layer import dequantize_layer, quantized_layers


def reload_in_float32(adapted: Model, name: str) -> None:
    """PEFT reads whole modules, token rows and biases in the base's dtype, which may be narrower than training's."""
    wholes = [each for each in adapted.modules() if isinstance(each, AuxiliaryTrainingWrapper)]
    biases = [each for key, each in adapted.named_parameters() if key.endswith("bias")]
    narrow = [each for each in (*biases, *(p for m in wholes for p in m.parameters())) if each.itemsize == 2]
    for parameter in filter(torch.is_floating_point, narrow):
        parameter.data = parameter.data.float()
    if narrow:
        load_tensors(adapted, name)


@torch.no_grad()
def merge_adapter(adapted: Model, dtype: torch.dtype, whole: PreTrainedModel | None = None) -> PreTrainedModel:
    """The stock model, with dense weights of `dtype`. One block at a time is in float32, and each is rounded once.

    If the adapted model is the language model of `whole`, the result is that whole.
    """
    unpack_ends(model := causal_lm(adapted), torch.float32)
    if any(type(end).__module__.startswith("peft.") for end in _ends(model)):
        # An update to one of a tied pair must not reach the other.
        for each in filter(None, (model, whole)):
            each.config.tie_word_embeddings = each.config.get_text_config().tie_word_embeddings = False
            each.all_tied_weights_keys = {}
        _untie_if_shared(model)
    for part in (*decoder_layers(model).values(), model):
        for name in quantized_layers(part):
            dequantize_layer(part, name, torch.float32)
        for layer in part.modules():
            if isinstance(layer, BaseTunerLayer) and not layer.merged:
                cast_weights(layer, torch.float32)
                layer.merge(safe_merge=True)
        cast_weights(part, dtype)
    for name, wrapper in list(model.named_modules()):
        if isinstance(wrapper, ModulesToSaveWrapper):  # unloading would put the untrained original back
            model.set_submodule(name, wrapper.modules_to_save[adapted.active_adapter])
    if getattr(whole or model, "is_quantized", False):
        (whole or model).dequantize(dtype)
    model = adapted.unload()
    if whole:
        cast_weights(model := rejoin(whole, model), dtype)
    _untie_if_shared(model)
    model.config.dtype = dtype
    return model


def _ends(model: PreTrainedModel) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _untie_if_shared(model: PreTrainedModel) -> None:
    """A save keeps only one of two tensors that share memory, which is right only if the config ties them."""
    if model.get_output_embeddings() is None:  # a classifier
        return
    embedding, head = (end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in _ends(model))
    head = getattr(head, "original_module", head)
    is_shared = getattr(embedding, "original_module", embedding).weight.data_ptr() == head.weight.data_ptr()
    if is_shared and not model.all_tied_weights_keys:
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
