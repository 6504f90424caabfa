"""A model's generation config: its stop tokens, and what keeps it from being saved. And a check of its logits."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from trainboost.errors import TrainboostError
from trainboost_kit.models.files import is_gguf


class NotFiniteError(TrainboostError):
    """A model gives NaN."""


def read_generation_config(name: str, **hub: Any) -> GenerationConfig | None:
    if is_gguf(name):  # its config has the stop tokens
        return None
    try:
        return GenerationConfig.from_pretrained(name, **hub)
    except OSError:  # the file is optional
        return None


def stop_tokens(*configs: Any) -> list[int]:
    """The `eos_token_id`s of these configs or tokenizers, each of which may have one or several."""
    found = (getattr(each, "eos_token_id", None) for each in configs)
    return list(dict.fromkeys(token for ids in found for token in ([ids] if isinstance(ids, int) else ids or ())))


def require_finite(
    logits: Tensor, name: str = "The model", cure: str = "Check that its weights are intact, or try --dtype float32."
) -> Tensor:
    """Raise on NaN or infinity, which `argmax` would hide. Minus infinity is allowed: it only rules a token out."""
    if not logits.amax(-1).isfinite().all():
        raise NotFiniteError(f"{name} gives NaN or infinite scores. {cure}")
    return logits


def make_savable(model: PreTrainedModel) -> str | None:
    """Drop the settings that generation ignores and transformers refuses to save. Returns a note if there were any."""
    config = getattr(model, "generation_config", None)
    if config is None or _is_valid(config):
        return None
    settings, kept = config.to_diff_dict(), GenerationConfig()
    dropped = []
    for name in sorted(settings, key=lambda name: name not in ("do_sample", "num_beams")):  # the others depend on these
        before = getattr(kept, name, None)
        setattr(kept, name, settings[name])
        if not _is_valid(kept):
            setattr(kept, name, before)
            setattr(config, name, before)
            dropped.append(f"{name} {settings[name]}")
    return f"The generation config is saved without {', '.join(dropped)}, which its other settings rule out."


def _is_valid(config: GenerationConfig) -> bool:
    try:
        config.validate(strict=True)
    except ValueError:
        return False
    return True
