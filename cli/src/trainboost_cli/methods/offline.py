"""What the methods that learn from judged answers share."""

import copy
from collections.abc import Iterator
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from trainboost_cli.methods.method import Method
from trainboost_cli.methods.tokenizing import each_row, in_batches
from trainboost_kit.compat.trl import prepare_rows
from trainboost_kit.contracts.capabilities import Workload
from trainboost_kit.data.fields import Example


class OfflineMethod(Method):
    workloads = frozenset({Workload.SEQUENCE_LOSS})

    def tokenize(self, rows: Dataset, processor: Any, args: TrainingArguments) -> Dataset:
        uncut = copy.copy(args)
        uncut.max_length = None
        return prepare_rows(self.trainer_class, in_batches(rows), processor, uncut)

    def _tokenized(self, rows: Dataset, processor: Any, args: TrainingArguments, *columns: str) -> Iterator[Example]:
        return each_row(self.tokenize(rows, processor, args).select_columns(list(columns)))
