"""Direct preference optimization."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, ScriptArguments

from trainboost_cli.methods.method import Passes, TokenRow, check_choices, check_reference, check_value
from trainboost_cli.methods.offline import OfflineMethod

_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


class Dpo(OfflineMethod):
    name, config_class, trainer_class, task = "dpo", DPOConfig, DPOTrainer, "pairs"
    figures: ClassVar[Mapping[str, str]] = {"loss": "loss", "accuracy": "rewards/accuracies"}
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "Share of pairs ranked right": ("rewards/accuracies",),
        "Margin": ("rewards/margins",),
        "Rewards": ("rewards/chosen", "rewards/rejected"),
    }

    def check(self, script: ScriptArguments, args: DPOConfig, is_evaluated: bool) -> None:
        check_choices(args, "loss_type")
        check_value("f_divergence_type", args.f_divergence_type, _DIVERGENCES)
        check_reference(args)

    def token_rows(self, rows: Dataset, processor: Any, args: DPOConfig) -> Iterator[TokenRow]:
        for row in self._tokenized(rows, processor, args, "prompt_ids", "chosen_ids", "rejected_ids"):
            yield TokenRow(row["prompt_ids"], {"chosen": row["chosen_ids"], "rejected": row["rejected_ids"]})

    def passes(self, args: DPOConfig) -> Passes:
        return Passes(sequences=2, has_reference=not args.precompute_ref_log_probs)


METHOD = Dpo()
