"""Maps the tensors of a call's arguments or outputs. Most are not nested, and torch's pytrees are slow for those."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from trainboost_kit.compat.torch import tree_map_only


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return tree_map_only(Tensor, function, value) if isinstance(value, tuple | list | dict) else value


def map_fields(function: Callable[[Tensor], Tensor], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: map_tensors(function, value) for name, value in fields.items()}
