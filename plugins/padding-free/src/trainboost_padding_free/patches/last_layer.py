"""The last layer's MLP feeds only the head, so it can skip the tokens that have no label to predict."""

from typing import Any

import torch
from torch import Tensor, nn

from trainboost_kit.models.structure import decoder_layers
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.patches.interface import find_mask


class LastMlp:
    """The rows to keep arrive with the layer's attention mask, so that a recomputation gets them too.

    Compiled code may change no state inside a checkpoint. There, `layout` is set from outside, or nothing is skipped.
    """

    def __init__(self, attention: nn.Module, mlp: nn.Module) -> None:
        self.layout: Layout | None = None
        attention.register_forward_pre_hook(self._take_layout, with_kwargs=True)
        mlp.register_forward_pre_hook(self._gather)
        mlp.register_forward_hook(self._scatter)

    def _take_layout(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            mask = find_mask(args, kwargs)
            self.layout = None if mask is None or mask.layout.scored is None else mask.layout

    def _gather(self, mlp: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if self.layout is None or self.layout.scored is None or len(args) != 1:
            return None
        return (args[0].index_select(1, self.layout.scored.to(args[0].device)),)

    def _scatter(self, mlp: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        layout = self.layout
        if not torch.compiler.is_compiling():
            self.layout = None
        if layout is None or layout.scored is None or len(args) != 1:
            return None
        rows = output.new_zeros(1, layout.sources.shape[0], output.shape[2])
        return rows.index_copy_(1, layout.scored.to(output.device), output)


def find_last_mlp(backbone: nn.Module, attentions: dict[str, nn.Module], recurrent: list[nn.Module]) -> LastMlp | None:
    """Hooks the last layer's MLP, if it is a dense one and no recurrent layer may follow it."""
    if not attentions:
        return None
    name, attention = [*attentions.items()][-1]
    layer = backbone.get_submodule(name.rpartition(".")[0])
    mlp: Any = getattr(layer, "mlp", None)
    is_last = not recurrent or (
        layer is [*decoder_layers(backbone).values()][-1] and set(recurrent).isdisjoint(layer.modules())
    )
    is_plain = type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts")
    return LastMlp(attention, mlp) if is_last and is_plain else None
