"""Models that score a whole text: reward models and classifiers. The config says so, and so picks the class."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from trainboost.errors import UnsupportedModelError

_SUFFIX = "ForSequenceClassification"


def is_classifier(config: PreTrainedConfig) -> bool:
    return (config.architectures or [""])[0].endswith(_SUFFIX)


def as_classifier(config: PreTrainedConfig, labels: Sequence[str]) -> PreTrainedConfig:
    """A copy that opens the same backbone with a score for each label."""
    config = deepcopy(config)
    if not is_classifier(config):
        if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
        elif remote := (getattr(config, "auto_map", None) or {}).get(f"AutoModel{_SUFFIX}"):
            config.architectures = [remote.rpartition(".")[2]]
    if not is_classifier(config):
        raise UnsupportedModelError(
            f"transformers has no sequence classifier for {config.model_type} models. Use a model of another family."
        )
    name_labels(config, labels)
    return config


def name_labels(config: PreTrainedConfig, labels: Sequence[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}
    if len(labels) > 1:
        config.problem_type = "single_label_classification"


def labels_of(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[number] for number in range(config.num_labels)]


def unnamed_labels(count: int) -> list[str]:
    """transformers' default label names."""
    return [f"LABEL_{number}" for number in range(count)]


@contextmanager
def expecting_new_head(is_expected: bool) -> Iterator[None]:
    """Hides transformers' table of missing and unused weights. `require_all_weights` checks the backbone's."""
    before = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if is_expected else before)
    try:
        yield
    finally:
        logging.set_verbosity(before)


def missing_pooler(model: PreTrainedModel, loading_info: Mapping[str, Any]) -> list[str]:
    """The pooler's name, if the checkpoint lacks it. Masked-LM training doesn't use it, so it is new like the head."""
    name = f"{model.base_model_prefix}.pooler"
    is_missing = any(key.startswith(f"{name}.") for key in loading_info["missing_keys"])
    return [name] if is_missing and head_modules(model) else []


def head_modules(model: PreTrainedModel) -> list[str]:
    """The names of a classifier's modules above its backbone. Other models have none."""
    if not type(model).__name__.endswith(_SUFFIX):
        return []
    return [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
