"""How well a model predicts a text."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainboost_kit.models.generation import require_finite
from trainboost_peft.quantizing.float32 import in_float32


def perplexity(model: PreTrainedModel, windows: Tensor, device: torch.device) -> float:
    """Each window is scored on its own, in float32."""
    with in_float32(model, device):
        losses = [model(input_ids=row, labels=row, use_cache=False).loss for row in windows.to(device).split(1)]
    loss = torch.stack(losses).mean()
    return require_finite(loss, cure="Nothing was saved. Check that its weights are whole.").exp().item()
