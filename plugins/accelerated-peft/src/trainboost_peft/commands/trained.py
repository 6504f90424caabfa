"""Opens a trained model for a command that writes it in another form."""

from functools import partial
from typing import Any

import torch

from trainboost import ConfigurationError
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.host.progress import phase
from trainboost_kit.models.classifiers import is_classifier
from trainboost_kit.models.generation import require_finite
from trainboost_kit.models.load_errors import explaining_load
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.models.training_record import PROBE_TEXT
from trainboost_peft.patches.merging import reload_in_float32
from trainboost_peft.quantizing.float32 import in_float32

_PREFIX_STEP = 4


def check_foldable(saved: SavedModel) -> None:
    if saved.adapter.is_prompt_learning:
        raise ConfigurationError("Prompt-learning adapters change no weight, so they can't be merged. Use it as it is.")
    if getattr(saved.adapter, "layer_replication", None):
        raise ConfigurationError("Replicated layers share weights, so they can't be merged. Use the adapter as it is.")


@phase("Loading the model")
def load_checked(saved: SavedModel, as_is: bool, with_tower: bool = False) -> tuple[Model, Any]:
    """The model and its tokenizer. An adapter is on its base, and checked against what training recorded."""
    with explaining_load(saved.base, "--base"):
        model, tokenizer = saved.load(with_tower=with_tower, device_map="cpu")
    if saved.adapter:
        reload_in_float32(model, saved.name)
    logits = centred_logits(model, torch.tensor([tokenizer(PROBE_TEXT)["input_ids"]]))
    require_finite(logits, saved.name, "Nothing was saved. Check that its weights are whole.")
    sample = None if as_is or not saved.adapter else saved.training.logits
    difference = sample and sample.difference(model, partial(centred_logits, model))
    if difference == "base":
        saved.refuse_base("its logits differ")
    if difference:
        raise ConfigurationError(
            f"{saved.name} doesn't give the logits that were recorded as its training ended, so nothing was saved. "
            "Copy it again from the run. If you changed it on purpose, delete its trainboost_trained.json."
        )
    return model, tokenizer


@phase("Checking the logits")
def centred_logits(model: Model, tokens: Any) -> Any:
    """The logits minus each row's mean, which no probability depends on."""
    with in_float32(causal_lm(model), tokens.device):
        if is_classifier(model.config):  # the scores of a few prefixes of the text
            ends = range(tokens.shape[1], 0, -_PREFIX_STEP)
            return torch.cat([model(input_ids=tokens[:, :end]).logits for end in ends])
        logits = model(input_ids=tokens, use_cache=False).logits
    return logits - logits.mean(-1, keepdim=True)
