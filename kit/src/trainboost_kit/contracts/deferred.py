"""The contract between the plugin that leaves weights on disk and whatever loads the model.

That plugin adds `open_weights` to the loader's arguments. It takes the name of the weights file or index, if that is
not the usual one, and gives the checkpoint's tensors, unread. transformers then converts and ties them as usual.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from transformers import PreTrainedModel

_LOADING: ContextVar[tuple[str, Mapping[str, Tensor]] | None] = ContextVar("deferred tensors", default=None)


class DeferredTensor(Tensor):
    """A frozen tensor with no memory. PyTorch's ops read its values; a kernel must call `contiguous()` to get them."""


def deferred_tensors() -> Mapping[str, Tensor] | None:
    """The checkpoint's tensors by their names on disk, while `load_deferred` runs."""
    return loading[1] if (loading := _LOADING.get()) else None


def name_of(model: PreTrainedModel) -> str:
    """Where a model that is being loaded comes from. transformers doesn't know, if it was given the tensors."""
    return loading[0] if (loading := _LOADING.get()) else model.name_or_path


@contextmanager
def deferring(name: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Marks the load of the checkpoint `name`, whose `tensors` are unread."""
    token = _LOADING.set((name, tensors))
    try:
        yield
    finally:
        _LOADING.reset(token)
