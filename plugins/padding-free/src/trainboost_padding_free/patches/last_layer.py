"""The last layer's MLP feeds only the head, so it can skip the tokens that have no label to predict."""

from typing import Any

from torch import Tensor, nn

from trainboost_padding_free.patches.interface import find_mask


class LastMlp:
    """The rows to keep arrive with the layer's attention mask, so that a recomputation gets them too."""

    def __init__(self, attention: nn.Module, mlp: nn.Module) -> None:
        self.forget()
        attention.register_forward_pre_hook(self._note, with_kwargs=True)
        mlp.register_forward_pre_hook(self._gather)
        mlp.register_forward_hook(self._scatter)

    def forget(self) -> None:
        self._rows: Tensor | None = None
        self._tokens = 0

    def _note(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = find_mask(args, kwargs)
        self._rows, self._tokens = mask.layout.scored if mask else None, 0

    def _gather(self, mlp: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if self._rows is None or len(args) != 1:
            return None
        self._rows, self._tokens = self._rows.to(args[0].device), args[0].shape[1]
        return (args[0].index_select(1, self._rows),)

    def _scatter(self, mlp: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        rows, tokens = self._rows, self._tokens
        self.forget()
        if rows is None or not tokens:
            return None
        return output.new_zeros(1, tokens, output.shape[2]).index_copy_(1, rows.to(output.device), output)
