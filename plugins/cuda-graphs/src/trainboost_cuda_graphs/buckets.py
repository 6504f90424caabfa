"""Chooses the sizes to capture, from the calls so far.

Buckets are a fixed share of the mean call apart, so padding is about half that share. Each is added when a call needs
it, and so they cover the commonest sizes. A call with no bucket of its own may use the next larger one, as long as the
padding of all calls stays under a limit. Otherwise it runs eagerly.
"""

from collections import deque
from collections.abc import Collection

from trainboost_kit.contracts.graphs import Sizes

_SPACING = 0.11
_MOST_PADDING = 0.06
_ALIGNMENT = 8  # tokens, for tensor cores
_RECENT_CALLS = 128


class BucketChooser:
    def __init__(self, most: int) -> None:
        self.calls = 0
        self._most, self._documents, self._prefix_keys = most, 0, 0
        self._recent: deque[int] = deque(maxlen=_RECENT_CALLS)
        self._allowance = 0.0
        """The padding that the limit still allows, in tokens."""

    def choose(self, call: Sizes, buckets: Collection[Sizes]) -> Sizes | None:
        """One of the buckets, a new one, or None. Ask once for each call."""
        self.calls += 1
        self._recent.append(call.tokens)
        self._documents = max(self._documents, call.documents)
        self._prefix_keys = max(self._prefix_keys, call.prefix_keys)
        # The last quarter of the graphs is kept for sizes that recur.
        spacing, left = self._spacing(), self._most - len(buckets)
        is_scarce = left <= self._most // 4

        if (best := min((each for each in buckets if each.holds(call)), default=None)) is not None:
            padding = best.tokens - call.tokens
            excess = padding - _MOST_PADDING * call.tokens
            is_allowed = padding < _ALIGNMENT or excess <= max(0, self._allowance)
            if (left and padding < spacing) or (is_scarce and is_allowed and padding < 2 * spacing):
                self._allowance -= excess
                return best

        nearest = min((each.tokens for each in buckets), key=lambda tokens: abs(tokens - call.tokens), default=None)
        tokens = call.tokens + (-call.tokens % _ALIGNMENT if nearest is None else (nearest - call.tokens) % spacing)
        if not left or (is_scarce and sum(0 <= tokens - each < spacing for each in self._recent) < 2):
            return None
        return Sizes(tokens, 2 * self._documents, 2 * self._prefix_keys)  # spare ones cost only empty programs

    def _spacing(self) -> int:
        """Closer if the calls barely differ, as packed rows do."""
        mean, spread = sum(self._recent) / len(self._recent), max(self._recent) - min(self._recent)
        return _ALIGNMENT * max(1, round(min(_SPACING * mean, spread) / _ALIGNMENT))
