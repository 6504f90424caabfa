"""Group relative policy optimization."""

from trl import GRPOConfig, GRPOTrainer
from trl.scripts.grpo import GRPOScriptArguments

from trainboost_cli.methods.method import check_choices
from trainboost_cli.methods.reinforcing import ReinforcingMethod


class Grpo(ReinforcingMethod):
    name, config_class, trainer_class, script_class = "grpo", GRPOConfig, GRPOTrainer, GRPOScriptArguments

    def check(self, script: GRPOScriptArguments, args: GRPOConfig, is_evaluated: bool) -> None:
        super().check(script, args, is_evaluated)
        check_choices(args, "loss_type", "importance_sampling_level", "multi_objective_aggregation")


METHOD = Grpo()
