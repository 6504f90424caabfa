"""What a replay would skip, since it runs no Python."""

from typing import Any

import torch

from trainboost_kit.compat.graphs import has_saved_tensor_hooks
from trainboost_kit.contracts.graphs import replay_obstacle
from trainboost_kit.kernels.tensors import is_in_backward, is_traced
from trainboost_kit.patching.patches import is_plain_tensor


def model_obstacle(model: Any) -> str | None:
    backbone = model.base_model
    # A packed format may keep the text that describes it on the host, as bytes that no kernel reads.
    tensors = (*model.parameters(), *model.buffers())
    devices = {each.device for each in tensors if not (each.is_cpu and each.dtype == torch.uint8 and each.ndim == 1)}
    if len(devices) > 1 or not next(model.parameters()).is_cuda:
        return "the model is not on one GPU"
    if reason := replay_obstacle(model):
        return reason
    if not all(is_plain_tensor(each) for each in backbone.parameters() if each.requires_grad):
        return "it trains a subclass of tensor"
    return None


def call_obstacle(device: torch.device) -> str | None:
    if is_traced() or torch.is_anomaly_enabled():
        return "a tracer or anomaly detection watches each op"
    if has_saved_tensor_hooks() or is_in_backward():
        return "the caller offloads or recomputes the activations"
    if torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return "the call is not on the default stream"  # two streams would race for the pool
    return None
