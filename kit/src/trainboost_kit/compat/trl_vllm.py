"""The private names of TRL's link to vLLM. Importing this imports no TRL."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from trainboost import UnsupportedModelError


def replace_sent_weights(trainer: Any, weights: Callable[[], Iterator[tuple[str, Tensor]]]) -> None:
    """On this instance alone. Each sync then sends vLLM what `weights` yields."""
    generation: Any = getattr(trainer, "vllm_generation", None)
    if not hasattr(generation, "_iter_named_params"):
        raise UnsupportedModelError(
            f"{type(trainer).__name__} can't send a quantised model to vLLM. Drop --use_vllm, or use a dense model."
        )
    generation._iter_named_params = weights
