"""REINFORCE with a leave-one-out baseline."""

from trl import RLOOConfig, RLOOTrainer
from trl.scripts.rloo import RLOOScriptArguments

from trainboost_cli.methods.reinforcing import ReinforcingMethod


class Rloo(ReinforcingMethod):
    name, config_class, trainer_class, script_class = "rloo", RLOOConfig, RLOOTrainer, RLOOScriptArguments


METHOD = Rloo()
