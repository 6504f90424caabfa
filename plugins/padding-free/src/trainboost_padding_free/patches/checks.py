"""Checks that a model gives the same results on a flat batch as on a padded one."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainboost import UnsupportedModelError
from trainboost.errors import TrainboostError
from trainboost_kit.compat.torch import CALL_OVERRIDE
from trainboost_kit.compat.transformers import attention_name, is_stateful
from trainboost_kit.contracts.recurrent import takes_segments
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.models.files import fixed_frequencies_limit
from trainboost_kit.models.structure import attention_layers, decoder_layers
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.probing import evaluating
from trainboost_kit.patching.threads import lock_of
from trainboost_padding_free.layout import Layout, arrange, find_documents, share_prefixes

_STATEFUL = (
    "it has recurrent or convolutional state that the fused ops don't serve, "
    "which would run on from one document into the next"
)
_ATTENTION, _TOKEN_BY_TOKEN = {"full_attention", "sliding_attention"}, {"mlp", "moe"}

FlatForward = Callable[[Layout, Tensor, Tensor], Any]
"""Runs the backbone flat, on token IDs and positions in the caller's shape."""

MAX_SHIFTED = 4096
"""Beyond this position, rounding in the rotary angles makes a shifted row differ from stock's by more than 1e-4."""

_RANDOM_SETTINGS = ("dropout", "pdrop", "jitter_noise", "layerdrop")
_STANCE = threading.RLock()


def checked_attention_layers(backbone: PreTrainedModel) -> dict[str, nn.Module]:
    """The text model's attention modules. Raises `LeaveStock` if anything else might mix tokens."""
    config, attentions = backbone.config.get_text_config(), attention_layers(backbone)
    recurrent = recurrent_layers(backbone)
    kinds, served = list(getattr(config, "layer_types", None) or ()), set(nn.ModuleList(recurrent).modules())
    owners = [backbone.get_submodule(name.rpartition(".")[0]) for name in attentions]
    stack = nn.ModuleList(decoder_layers(backbone).values() if recurrent else owners)
    if any(isinstance(each, nn.Conv1d) and each not in served for each in stack.modules()):
        raise LeaveStock(_STATEFUL)
    if unknown := {kind for kind in kinds if "attention" in kind} - _ATTENTION - {"linear_attention"}:
        raise LeaveStock(f"it has {unknown.pop()} layers")
    if not recurrent and (is_stateful(backbone) or set(kinds) - _ATTENTION):
        raise LeaveStock(_STATEFUL)
    is_covered = len(attentions) == config.num_hidden_layers
    if recurrent:
        layers = [set(layer.modules()) for layer in stack]
        is_covered = all(
            kind in _TOKEN_BY_TOKEN or not parts.isdisjoint(attentions.values() if kind in _ATTENTION else recurrent)
            for parts, kind in zip(layers, kinds or [""] * len(layers), strict=False)
        )
    if not is_covered:
        raise LeaveStock("its layers don't use transformers' attention interface")
    return attentions


def text_model(backbone: PreTrainedModel) -> Any:
    return backbone if backbone.config.get_text_config() is backbone.config else backbone.get_decoder()


def recurrent_layers(backbone: PreTrainedModel) -> list[nn.Module]:
    return [module for module in text_model(backbone).modules() if takes_segments(module)]


def has_dropout(root: nn.Module) -> bool:
    """Whether any of its modules, in its present mode, draws random numbers for each token."""
    return any(
        name.endswith(_RANDOM_SETTINGS) or (name == "p" and "Dropout" in type(module).__name__)
        for module in root.modules()
        if module.training
        for name, value in [*vars(module).items()]
        if isinstance(value, float) and value > 0
    )


def drops_attention(attentions: Iterable[nn.Module]) -> bool:
    """Whether a layer may drop attention weights right now. The dropout of its adapters doesn't count."""
    parts = [part for attention in attentions for part in (attention, *attention.children()) if part.training]
    rates = (getattr(part, name, 0) for part in parts for name in ("attention_dropout", "dropout", "p"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def shift_limit(backbone: PreTrainedModel) -> int:
    """Up to this position, a rotary model should depend only on relative positions. Zero for any other model."""
    config = backbone.config.get_text_config()
    tables = sum(isinstance(module, nn.Embedding) for module in backbone.get_decoder().modules())
    if tables > 1 or not getattr(config, "rope_parameters", None):
        return 0
    return int(min(MAX_SHIFTED, fixed_frequencies_limit(config), getattr(config, "max_position_embeddings", math.inf)))


def input_device(backbone: PreTrainedModel) -> torch.device:
    device = backbone.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded


def adapts_row_by_row(model: nn.Module) -> bool:
    """For mixed-adapter batches and aLoRA, PEFT hands each layer a value for each row, through hooks."""
    layers = (module for module in model.modules() if "base_layer" in module._modules)
    hooks = (hook for layer in layers for hook in layer._forward_pre_hooks.values())
    return any({"adapter_names", "alora_offsets"} & getattr(hook, "keywords", {}).keys() for hook in hooks)


@contextmanager
def checking(backbone: PreTrainedModel, reason: str) -> Iterator[None]:
    """Runs a check in evaluation mode. An error in the model's code becomes a `LeaveStock` with this reason."""
    with _eagerly(backbone), evaluating(backbone):
        try:
            yield
        except (LeaveStock, TrainboostError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise LeaveStock(f"{reason} ({type(error).__name__})") from error


@contextmanager
def _eagerly(backbone: PreTrainedModel) -> Iterator[None]:
    """The compiler's stance holds for every thread, so it is changed only for a model with compiled parts."""
    with ExitStack() as stack:
        if any(map(_is_compiled, backbone.modules())) or "flex" in str(attention_name(backbone.config)):
            stack.enter_context(lock_of(backbone).exclusive())
            stack.enter_context(_STANCE)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_compiled(module: nn.Module) -> bool:
    return any(hasattr(each, "get_compiler_config") for each in (getattr(module, CALL_OVERRIDE), module.forward))


def compare_with_stock(backbone: PreTrainedModel, stock: Callable[..., Any], flat: FlatForward) -> int:
    """Run a few tokens both ways, with padding, a shared prefix and unread tokens. A difference is a `LeaveStock`.

    Gives the `shift_limit` if the results also hold with all positions moved that far, and otherwise zero.
    """
    tokens, mask = random_tokens(backbone, 3, 10), np.arange(10) < np.array([[10], [8], [6]])
    tokens[1, :5] = tokens[0, :5]
    with checking(backbone, "it doesn't run on a flat batch"):
        agrees = _comparison(backbone, stock, flat, tokens, mask, scored=mask & (np.arange(10) > 2))
        for limit in dict.fromkeys((shift_limit(backbone), 0)):
            if agrees(max(0, limit - 10)):
                return limit
    raise LeaveStock("a flat batch changes its outputs")


def ignores_left_padding(backbone: PreTrainedModel, stock: Callable[..., Any], flat: FlatForward) -> bool:
    """Stock's recurrent layers run over the padding, where a bias would give them a nonzero state."""
    mask = np.arange(8) >= np.array([[6], [5]])
    with _eagerly(backbone), evaluating(backbone):
        return _comparison(backbone, stock, flat, random_tokens(backbone, 2, 8), mask, scored=mask)(0)


def _comparison(
    backbone: PreTrainedModel, stock: Callable[..., Any], flat: FlatForward, tokens: Any, mask: Any, scored: Any
) -> Callable[[int], bool]:
    """Gives a function that says whether the flat batch, with its positions moved by some shift, agrees with stock."""
    device, positions = input_device(backbone), np.indices(tokens.shape)[1]
    documents, shared = share_prefixes(find_documents(positions, mask), positions, tokens)
    layout = arrange(documents, shared, tokens.shape, device, scored, {})
    ids, real, position_ids, read = (torch.from_numpy(x).to(device) for x in (tokens, mask, positions, scored))
    expected = stock(input_ids=ids, attention_mask=real.long(), use_cache=False)[0]
    return lambda shift: near(backbone, flat(layout, ids, position_ids + shift)[0], expected, read)


def refuse_if_documents_mix(backbone: PreTrainedModel, stock: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """For a model that stays stock and gets packed rows: its own code must keep documents apart."""
    device = kwargs["position_ids"].device
    bounds = torch.tensor([0, 4, 8], dtype=torch.int32, device=device)
    steps = torch.arange(8, device=device)[None]
    hints = {"position_ids": steps % 4, "seq_idx": (steps // 4).int(), "max_length_q": 4, "max_length_k": 4}
    hints |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    hints = {name: hint for name, hint in hints.items() if kwargs.get(name) is not None}
    ids = torch.from_numpy(random_tokens(backbone, 2, 8)).to(device)
    ids[1, 4:] = ids[0, 4:]
    with evaluating(backbone):
        first, second = (stock(input_ids=row[None], use_cache=False, **hints)[0] for row in ids)
    if not near(backbone, first, second, steps == 4):
        raise UnsupportedModelError(
            f"{type(backbone).__name__} carries state from one packed document into the next. "
            "Train it on padded batches: switch off packing and padding_free in the trainer's arguments."
        )


def near(backbone: PreTrainedModel, actual: Tensor, expected: Tensor, read: Tensor) -> bool:
    """Whether they agree at the `read` positions. The tolerance allows for rounding through many layers."""
    weight = read.to(expected.device)[..., None]
    difference = ((actual.float() - expected.float()) * weight).nan_to_num(torch.inf)
    error = difference.norm() / (expected * weight).float().norm()
    is_narrow = any(product_dtype(each).itemsize == 2 for each in (backbone.get_input_embeddings().weight, expected))
    is_narrow |= getattr(backbone.config, "quantization_config", None) is not None
    return bool(error <= (0.1 if is_narrow else 1e-2 if expected.is_cuda else 1e-3))  # a GPU may use TF32


def random_tokens(backbone: PreTrainedModel, rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, min(1000, backbone.config.get_text_config().vocab_size), (rows, length))
