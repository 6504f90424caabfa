"""The bytes of one weight."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from torch import Tensor

from trainboost_kit.models.weights_files import Span


class StoredBytes:
    """Spans of files, end to end. There are several if the model joins what the checkpoint holds apart."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._starts = [0, *accumulate(span.size for span in spans)]
        self.size = self._starts[-1]
        self.resident: Tensor | None = None
        """A copy on the device, while the budget has room for one."""
        self.is_routed = False
        """Whether the tokens choose which part is read, so that nothing can be read ahead."""

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            span, skipped = self._spans[index], start - self._starts[index]
            size = min(span.size - skipped, stop - start)
            yield Span(span.file, span.offset + skipped, size)
            start, index = start + size, index + 1

    def read_into(self, start: int, buffer: Tensor) -> None:
        """Fill a `uint8` tensor on the host."""
        rest = memoryview(buffer.numpy())  # type: ignore[arg-type]
        for span in self.spans(start, start + len(rest)):
            span.file.read_into(span.offset, rest[: span.size])
            rest = rest[span.size :]
