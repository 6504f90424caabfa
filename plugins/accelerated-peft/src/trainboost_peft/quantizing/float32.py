"""Runs a model in float32 without ever holding it in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from trainboost_kit.models.structure import decoder_layers
from trainboost_kit.patching.attributes import replacing


@contextmanager
def widened_on(module: nn.Module, device: torch.device) -> Iterator[None]:
    """The module's tensors are on `device` for a while, with floats widened. Changes to their values are lost."""
    kept = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in kept:
            tensor.data = data.to(device, torch.float32 if data.is_floating_point() else None)
        with ExitStack() as stack:
            for part in module.modules():
                if hasattr(type(part), "to_dense"):  # packed weights, which decode to this dtype
                    stack.enter_context(replacing(part, "compute_dtype", torch.float32))
                if scale := vars(part).get("scalar_embed_scale"):  # as in Gemma; a load in 16 bits has rounded it
                    part.get_buffer("embed_scale").fill_(scale)
            yield
    finally:
        for tensor, data in kept:
            tensor.data = data


@contextmanager
def outside_blocks_in_float32(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Widens all but the decoder's blocks, which are nearly all of a large model."""
    blocks = decoder_layers(model)
    parent = model.get_submodule(next(iter(blocks)).rpartition(".")[0])
    with ExitStack() as stack:
        children, parent._modules = parent._modules, {}
        try:
            stack.enter_context(widened_on(model, device))
        finally:
            parent._modules = children
        yield


@contextmanager
def in_float32(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Each block is widened only while it runs."""
    with outside_blocks_in_float32(model, device), ExitStack() as hooks, ExitStack() as widened, torch.no_grad():
        for block in decoder_layers(model).values():
            hooks.enter_context(
                block.register_forward_pre_hook(lambda block, _: widened.enter_context(widened_on(block, device)))
            )
            hooks.enter_context(block.register_forward_hook(lambda *_: widened.close()))
        yield
