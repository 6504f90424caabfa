"""The last layer's MLP feeds only the head, so it can skip the tokens that have no label to predict."""

from typing import Any

import torch
from torch import Tensor, nn

from trainboost_kit.contracts.context import ForwardContext, find_context
from trainboost_kit.models.structure import decoder_layers
from trainboost_kit.patching.threads import THREAD


def skip_unscored_tokens(backbone: nn.Module, attentions: dict[str, nn.Module], recurrent: list[nn.Module]) -> None:
    """Hooks the last layer's MLP, if it is a dense one and no recurrent layer may follow it."""
    if not attentions:
        return
    name, attention = [*attentions.items()][-1]
    layer = backbone.get_submodule(name.rpartition(".")[0])
    mlp: Any = getattr(layer, "mlp", None)
    is_last = not recurrent or (
        layer is [*decoder_layers(backbone).values()][-1] and set(recurrent).isdisjoint(layer.modules())
    )
    if is_last and type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts"):
        attention.register_forward_pre_hook(_take_context, with_kwargs=True)
        mlp.register_forward_pre_hook(_gather)
        mlp.register_forward_hook(_scatter, always_call=True)  # a recomputation may stop inside the MLP


def _take_context(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The MLP gets no context. It takes the one that the attention before it got, which a recomputation has too."""
    if not torch.compiler.is_compiling():
        THREAD.layer_context = find_context(args, kwargs)


def _context(args: tuple[Any, ...]) -> ForwardContext | None:
    """Compiled code may change no state inside a checkpoint. So it skips only if the whole backbone is compiled."""
    context = THREAD.context if torch.compiler.is_compiling() else THREAD.layer_context
    if context is None or context.scored is None or len(args) != 1:
        return None
    return context if context.is_compiled or not torch.compiler.is_compiling() else None


def _gather(mlp: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    context: Any = _context(args)
    return None if context is None else (args[0].index_select(1, context.scored.to(args[0].device)),)


def _scatter(mlp: nn.Module, args: tuple[Any, ...], output: Tensor | None) -> Tensor | None:
    context: Any = _context(args)
    if not torch.compiler.is_compiling():
        THREAD.layer_context = None
    if context is None or output is None:
        return None
    rows = output.new_zeros(1, context.sources.shape[0], output.shape[2])
    return rows.index_copy_(1, context.scored.to(output.device), output)
