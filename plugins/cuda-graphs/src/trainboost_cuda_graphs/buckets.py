"""Chooses the sizes to capture, from the calls so far.

Buckets are a fixed share of the mean call apart, so padding is about half that share. Each is added when a call first
needs it, and so they cover the commonest sizes. A call far from all of them runs eagerly.
"""

from collections.abc import Collection

from trainboost_kit.contracts.graphs import Sizes

_SPACING = 0.09
_ALIGNMENT = 8  # tokens, for tensor cores


class BucketChooser:
    def __init__(self, most: int) -> None:
        self.calls = 0
        self._most, self._tokens, self._documents, self._prefix_keys = most, 0, 0, 0

    def note(self, call: Sizes) -> None:
        self.calls, self._tokens = self.calls + 1, self._tokens + call.tokens
        self._documents = max(self._documents, call.documents)
        self._prefix_keys = max(self._prefix_keys, call.prefix_keys)

    def choose(self, call: Sizes, buckets: Collection[Sizes]) -> Sizes | None:
        """One of the buckets, a new one, or None."""
        spacing = _ALIGNMENT * max(1, round(_SPACING * self._tokens / self.calls / _ALIGNMENT))
        best = min((each for each in buckets if each.holds(call)), default=None)
        is_full = len(buckets) >= self._most
        if best is not None and best.tokens - call.tokens < spacing * (2 if is_full else 1):
            return best
        if is_full:
            return None
        nearest = min((each.tokens for each in buckets), key=lambda tokens: abs(tokens - call.tokens), default=0)
        # Spare documents and keys cost only empty programs.
        return Sizes(call.tokens + (nearest - call.tokens) % spacing, 2 * self._documents, 2 * self._prefix_keys)
