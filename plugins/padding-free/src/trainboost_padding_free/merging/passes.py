"""A pass: consecutive microbatches whose calls of the model run as one.

The first microbatch's call runs the model on the rows of all. Each then gets its part of the output, cut off from the
graph, so that its backward only leaves a gradient there. The last one's backward takes them all through the model.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from trainboost import PatchRecord
from trainboost_kit.compat.torch import tree_flatten, tree_unflatten
from trainboost_padding_free.merging.calls import Interceptor
from trainboost_padding_free.merging.rows import PackedRow, Rows

Call = tuple[PackedRow, Any]  # with the model's output


def cut(sizes: Sequence[int], cap: int) -> list[range]:
    """The fewest runs of at most `cap` in all, as even as they can be. A larger size is a run by itself."""

    def fill(limit: int) -> list[range]:
        starts, total = [], limit + 1
        for at, size in enumerate(sizes):
            if (total := total + size) > limit:
                starts.append(at)
                total = size
        return [range(start, end) for start, end in zip(starts, [*starts[1:], len(sizes)], strict=True)]

    fewest = len(fill(cap))
    return fill(bisect_left(range(cap), True, key=lambda limit: len(fill(limit)) <= fewest))


@dataclass
class Pass:
    microbatches: Sequence[Sequence[Rows]]
    """For each, the rows of the calls that it may make."""
    interceptors: Sequence[Interceptor]
    record: PatchRecord
    skipped_rows: int = 0
    """How many get no backward."""
    _index: int = -1
    _calls_made: int = 0
    _outputs: dict[int, list["_SharedOutput"]] = field(default_factory=dict)
    """By the call's place among its microbatch's calls. Each has other rows, and there is none if those run alone."""

    @property
    def tokens(self) -> int:
        return sum(max(map(len, each)) for each in self.microbatches)

    @property
    def is_at_end(self) -> bool:
        return self._index == len(self.microbatches) - 1

    @contextmanager
    def next_microbatch(self) -> Iterator[None]:
        """Within this, the models' calls are answered from the pass."""
        self._index, self._calls_made = self._index + 1, 0
        with ExitStack() as stack:
            for each in self.interceptors:
                stack.enter_context(each.answering(self._answer))
            yield

    def finish(self) -> None:
        """Take any gradients that still wait through the model, and let go of its graph."""
        while self._outputs:
            for output in self._outputs.popitem()[1]:
                output.flush()

    def _answer(self, interceptor: Interceptor, kwargs: dict[str, Any]) -> Any:
        """This call's part of a merged one, or None if it must run alone."""
        place, self._calls_made = self._calls_made, self._calls_made + 1
        expected, state = self.microbatches[self._index], interceptor.state(kwargs)
        if self._index == 0:
            kind = next((kind for kind, rows in enumerate(expected) if rows.match(kwargs)), None)
            if kind is not None and not interceptor.problem:
                self._outputs[place] = self._run(interceptor, kwargs, kind, state)
        outputs = self._outputs.get(place, [])
        if outputs and self._index and (outputs[0].state != state or not expected[outputs[0].kind].match(kwargs)):
            while outputs:
                outputs.pop().flush()
        if not outputs:
            self.skipped_rows = 0
            self.record.count(interceptor.problem or "the trainer made a call that wasn't expected")
            return None
        parts = zip(*(each.parts(self._index, self.is_at_end) for each in outputs), strict=True)
        return tree_unflatten([None if each[0] is None else reduce(add, each) for each in parts], outputs[0].structure)

    def _run(self, interceptor: Interceptor, kwargs: dict[str, Any], kind: int, state: Any) -> list["_SharedOutput"]:
        calls = self._calls(interceptor, kwargs, kind)
        if any(output is None for _, output in calls):
            return []
        self.record.calls += len(self.microbatches) > 1
        return [_SharedOutput(output, row, kind, state) for row, output in calls]

    def _calls(self, interceptor: Interceptor, kwargs: dict[str, Any], kind: int) -> list[Call]:
        row = PackedRow([each[kind] for each in self.microbatches], kwargs["input_ids"].device)
        return [(row, interceptor.run(row, kwargs))]


class _SharedOutput:
    """What a merged call gave for each token."""

    def __init__(self, output: Any, row: PackedRow, kind: int, state: Any) -> None:
        self._row, self.kind, self.state = row, kind, state
        leaves, self.structure = tree_flatten(output)
        self._values: list[Any] = [each if row.is_per_token(each) else None for each in leaves]
        self._in_graph = {at: each for at, each in enumerate(self._values) if each is not None and each.requires_grad}
        self._cut_off = {at: each.detach().requires_grad_() for at, each in self._in_graph.items()}

    def parts(self, index: int, is_last: bool) -> list[Tensor | None]:
        """One microbatch's part of each leaf, with zeros for its rows that this call didn't have."""
        sources = self._cut_off
        if is_last and sources:
            sources = dict(zip(sources, _AddWaiting.apply([*sources.values()], *self._in_graph.values()), strict=True))
        values = (sources.get(at, each) for at, each in enumerate(self._values))
        return [None if each is None else self._row.unpack(each, index) for each in values]

    def flush(self) -> None:
        if waiting := {at: each.grad for at, each in self._cut_off.items() if each.grad is not None}:
            device = self._row.inputs["input_ids"].device
            with torch.inference_mode(False), torch.autocast(device.type, enabled=False):  # a callback may be in either
                torch.autograd.backward([self._in_graph[at] for at in waiting], [*waiting.values()])


class _AddWaiting(torch.autograd.Function):
    """Returns the outputs. Backward adds the gradients that earlier microbatches left on their `cut_off` twins."""

    @staticmethod
    def forward(ctx: Any, cut_off: list[Tensor], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut_off = cut_off
        return tuple(each.detach() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        totals = []
        for grad, twin in zip(grads, ctx.cut_off, strict=True):
            waiting, twin.grad = twin.grad, None
            totals.append(grad if waiting is None else waiting if grad is None else waiting.add_(grad))
        return None, *totals
