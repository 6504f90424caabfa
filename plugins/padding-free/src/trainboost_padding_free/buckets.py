"""Pads a planned call to a bucket, for CUDA graphs.

Padding is copies of the first token, in documents of their own. So its activations are finite whenever that token's
are, and the zero gradient that it gets adds exactly nothing to any weight's.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost_kit.contracts.graphs import Sizes
from trainboost_kit.patching.patches import LeaveStock
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.spans import Spans

_PADDED = {"input_ids", "inputs_embeds", "position_ids", "attention_mask"}
_FOR_THE_LOSS = {"labels", "shift_labels", "num_items_in_batch"}
_CONSTANTS = {bool, int, float, str, type(None)}


class PlannedCall:
    """A `FlatCall`. `run` takes a layout and the backbone's flat arguments."""

    def __init__(
        self,
        run: Callable[[Layout, dict[str, Any]], Any],
        layout: Layout,
        flat: dict[str, Any],
        is_hybrid: bool = False,
    ) -> None:
        self._run, self._layout, self._flat, self._is_hybrid = run, layout, flat, is_hybrid
        spans = layout.spans
        self.sizes = Sizes(spans.queries, len(spans.query_lengths), spans.keys - spans.queries)
        self.embeddings: Tensor | None = flat.get("inputs_embeds")
        self._inputs = ["position_ids", *(["input_ids"] if self.embeddings is None else [])]
        self._options = {name: flat[name] for name in flat if name not in _PADDED and name not in _FOR_THE_LOSS}

    def options(self) -> Hashable:
        if self._is_hybrid:
            raise LeaveStock("its recurrent layers size their launches by each batch's documents")
        if self._layout.keeps_shape:
            raise LeaveStock("your code can see the layers' shapes")
        for name, value in self._options.items():
            if type(value) not in _CONSTANTS:
                raise LeaveStock(f"the batch has {name}")
        return *self._options.items(), self.embeddings is None

    def run(self) -> Any:
        return self._run(self._layout, self._flat)

    def table(self, bucket: Sizes) -> Tensor:
        inputs = np.empty((len(self._inputs), bucket.tokens), np.int32)
        for row, name in zip(inputs, self._inputs, strict=True):
            values = self._layout.host_inputs[name]
            row[: len(values)], row[len(values) :] = values, values[0]
        return torch.from_numpy(np.append(inputs, self._layout.spans.padded(bucket).host_table.numpy()))

    def run_padded(self, bucket: Sizes, table: Tensor, embeddings: Tensor | None) -> Any:
        spans, end = self._layout.spans.padded(bucket), len(self._inputs) * bucket.tokens
        spans.tables[table.device] = table[end:]
        inputs = dict(zip(self._inputs, table[:end].long().view(-1, 1, bucket.tokens), strict=True))
        flat = self._options | inputs | ({} if embeddings is None else {"inputs_embeds": embeddings})
        # The number of scored tokens varies, so the last MLP runs on all.
        return self._run(replace(self._layout, spans=spans, scored=None, inputs=inputs), flat)

    def variation(self) -> "PlannedCall":
        tokens = (self.sizes.tokens + 1) // 2
        inputs = {name: values[::-1][:tokens] for name, values in self._layout.host_inputs.items()}
        layout = replace(self._layout, spans=Spans([tokens], [tokens]), host_inputs=inputs)
        flat = self._flat | ({} if self.embeddings is None else {"inputs_embeds": self.embeddings[:, -tokens:]})
        return PlannedCall(self._run, layout, flat)
