"""What the methods that learn from judged answers share."""

import copy
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from trainboost_cli.methods.method import Method
from trainboost_kit.compat.trl import prepare_rows
from trainboost_kit.contracts.capabilities import Workload


class OfflineMethod(Method):
    workloads = frozenset({Workload.SEQUENCE_LOSS})

    def tokenize(self, rows: Dataset, processor: Any, args: TrainingArguments) -> Dataset:
        uncut = copy.copy(args)
        uncut.max_length = None
        return prepare_rows(self.trainer_class, rows, processor, uncut)

    def _tokenized(self, rows: Dataset, processor: Any, args: TrainingArguments, *columns: str) -> Dataset:
        return self.tokenize(rows, processor, args).select_columns(list(columns))
