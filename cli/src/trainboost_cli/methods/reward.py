"""A reward model, from pairs."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from datasets import Dataset
from trl import RewardConfig, RewardTrainer
from trl.data_utils import common_prefix_length

from trainboost_cli.methods.method import Passes, TokenRow
from trainboost_cli.methods.offline import OfflineMethod
from trainboost_kit.contracts.capabilities import Workload


class Reward(OfflineMethod):
    name, config_class, trainer_class, task = "reward", RewardConfig, RewardTrainer, "pairs and margins"
    workloads = frozenset({Workload.SEQUENCE_LOSS, Workload.CLASSIFICATION})
    scores, drops_long_rows = 1, True
    figures: ClassVar[Mapping[str, str]] = {"loss": "loss", "accuracy": "accuracy"}
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "Share of pairs ranked right": ("accuracy",),
        "Margin": ("margin",),
        "Mean reward": ("mean_reward",),
    }

    def token_rows(self, rows: Dataset, processor: Any, args: RewardConfig) -> Iterator[TokenRow]:
        margin = {"margin"} & next(iter(rows)).keys()
        for row in self._tokenized(rows, processor, args, "chosen_ids", "rejected_ids", *margin):
            shared = common_prefix_length(row["chosen_ids"], row["rejected_ids"])
            answers = {side: row[f"{side}_ids"][shared:] for side in ("chosen", "rejected")}
            yield TokenRow(row["chosen_ids"][:shared], answers, extra=row.get("margin"))

    def passes(self, args: RewardConfig) -> Passes:
        return Passes(sequences=2)


METHOD = Reward()
