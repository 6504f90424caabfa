"""A vision-language model whose language model was loaded, and adapted, alone."""

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from trainboost_kit.models.loading import model_class, skeleton
from trainboost_kit.models.structure import backbone_name


def has_separate_tower(config: PreTrainedConfig) -> bool:
    """Whether loading it as a language model leaves out its vision tower."""
    whole, text = model_class(config, as_saved=True), MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return (
        bool(getattr(config, "vision_config", None))
        and issubclass(whole, PreTrainedModel)
        and text not in (whole, None)
    )


def layers_outside_decoder(config: PreTrainedConfig) -> list[str]:
    """The names of the linear layers outside the decoder, the head included."""
    whole = skeleton(config, False, as_saved=True)
    inside = set(whole.get_decoder().modules()) - {whole.get_output_embeddings()}
    return [name for name, each in whole.named_modules() if isinstance(each, nn.Linear) and each not in inside]


def language_model_of(whole: PreTrainedModel) -> PreTrainedModel:
    """A text-only model that shares the modules of `whole`, under the text-only class's names."""
    text, decoder = skeleton(whole.config, False), whole.get_decoder()
    if isinstance(decoder, type(text)):  # as in Llama 4
        return decoder
    text.set_submodule(str(backbone_name(text)), decoder)
    text.set_output_embeddings(whole.get_output_embeddings())
    text.config, text.generation_config = whole.config.get_text_config(), whole.generation_config
    return text


def rejoin(whole: PreTrainedModel, text: PreTrainedModel) -> PreTrainedModel:
    """Copy the language model's head and generation config back to `whole`. Their decoder is shared already."""
    whole.set_output_embeddings(text.get_output_embeddings())
    whole.generation_config = text.generation_config
    return whole
