"""What a flat batch is. The layers get it as their attention mask, so it also reaches a recomputation in any thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from trainboost_kit.contracts.graphs import Sizes
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.patching.patches import LeaveStock


class MaskedBlock(NamedTuple):
    """Flat tokens that attend under a mask of their own, such as those of a picture, which all see each other."""

    queries: Tensor
    keys: Tensor
    mask: Tensor


class FlatBatch(NamedTuple):
    """A call whose shared prefixes are computed once, and whose backbone gives the head its outputs flat."""

    tokens: int
    places: Tensor
    """For each of the caller's tokens, its flat index, or -1 if it isn't computed."""

    def copies(self, mask: Tensor | None) -> Tensor:
        """`[1, tokens]`: how many of the caller's tokens each flat one stands for, of those in its attention mask."""
        counts = self.places >= 0 if mask is None else mask.flatten() != 0
        return self.places.new_zeros(self.tokens + 1).index_add_(0, self.places + 1, counts.to(self.places))[None, 1:]


@dataclass(frozen=True)
class ForwardContext:
    documents: Any
    """Where the documents lie and which prefixes they share, in the form that `attend` reads."""
    attend: Callable[..., tuple[Tensor, None]]
    """One of transformers' attention functions, which first gets the name of the implementation that it stands for."""
    sources: Tensor
    """For each flat token, its index among the caller's tokens."""
    scored: Tensor | None = None
    """The tokens whose final state is read, if not all are."""
    segments: Segments | None = None
    """The documents, for recurrent layers."""
    cache: Any = None
    """A rollout's keys and values. After its prefill, the layers get one new token for each row."""
    bucket: Sizes | None = None
    """The sizes that the batch is padded to, for a CUDA graph."""
    is_compiled: bool = False
    """Whether torch.compile traces the whole backbone."""
    window: int | None = None
    """In the copy that one kind of layer gets: how many keys a query sees."""
    blocks: tuple[MaskedBlock, ...] = ()

    def __getitem__(self, index: tuple[slice, ...]) -> "ForwardContext":
        """Gemma 4 cuts its masks down to the positions whose logits are wanted, which here are all."""
        if any(each.start or each.stop is not None for each in index):
            raise LeaveStock("the model slices its attention mask")
        return self


def most_copied_keys(tokens: int) -> int:
    """Attention that needs a copy of a shared prefix for each document holds at most this many keys at once."""
    return max(4 * tokens, 1 << 14)


def find_context(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ForwardContext | None:
    """Among a layer's arguments."""
    for value in (*kwargs.values(), *args):
        if type(value) is ForwardContext:
            return value
    return None
