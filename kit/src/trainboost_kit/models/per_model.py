"""A plugin's state for each model that it serves. Preference tuning, for one, has a policy and a reference."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from trainboost_kit.contracts.head import causal_lm

T = TypeVar("T")


class PerModel(Generic[T]):
    """A model and its PEFT wrapper share one state. It outlives the model, for the report, so it must not hold it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._live: WeakKeyDictionary[nn.Module, T] = WeakKeyDictionary()
        self._all: list[T] = []

    def __getitem__(self, model: nn.Module) -> T:
        model = causal_lm(model)
        if model not in self._live:
            self._live[model] = self._make()
            self._all.append(self._live[model])
        return self._live[model]

    def __iter__(self) -> Iterator[T]:
        return iter(self._all)
