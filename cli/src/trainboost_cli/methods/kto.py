"""Kahneman-Tversky optimization."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from datasets import Dataset
from trl import KTOConfig, KTOTrainer, ScriptArguments, unpair_preference_dataset

from trainboost import ConfigurationError
from trainboost_cli.methods.method import Passes, TokenRow, check_reference
from trainboost_cli.methods.offline import OfflineMethod
from trainboost_cli.methods.tokenizing import each_row


class Kto(OfflineMethod):
    name, config_class, trainer_class, task = "kto", KTOConfig, KTOTrainer, "verdicts"
    least_rows = 2
    figures: ClassVar[Mapping[str, str]] = {"loss": "loss", "margin": "rewards/margins"}
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "Margin": ("rewards/margins",),
        "Rewards": ("rewards/chosen", "rewards/rejected"),
        "KL divergence from the reference": ("kl",),
    }

    def check(self, script: ScriptArguments, args: KTOConfig, is_evaluated: bool) -> None:
        check_reference(args)
        if args.loss_type == "kto" and (
            args.per_device_train_batch_size < 2 or args.train_sampling_strategy != "sequential"
        ):
            raise ConfigurationError(
                "KTO pairs each prompt with the next row's answer, for its KL term. Make "
                "--per_device_train_batch_size at least 2, and leave --train_sampling_strategy sequential."
            )

    def token_rows(self, rows: Dataset, processor: Any, args: KTOConfig) -> Iterator[TokenRow]:
        for row in self._tokenized(rows, processor, args, "prompt_ids", "completion_ids", "label"):
            verdict = "good" if row["label"] else "bad"
            yield TokenRow(row["prompt_ids"], {verdict: row["completion_ids"]}, verdict)

    def row_numbers(self, rows: Dataset, args: KTOConfig) -> Sequence[int] | None:
        """TRL makes two rows of each pair, in an order of its own."""
        if "chosen" not in rows.column_names:
            return None
        numbers = list(range(sum(1 for _ in each_row(rows.select_columns("chosen")))))
        pairs = Dataset.from_dict({"chosen": numbers, "rejected": numbers})
        return unpair_preference_dataset(pairs, num_proc=args.dataset_num_proc)["completion"]

    def passes(self, args: KTOConfig) -> Passes:
        return Passes(has_reference=not args.precompute_ref_log_probs)


METHOD = Kto()
