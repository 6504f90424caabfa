"""Group relative policy optimization."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from transformers import Trainer
from trl import GRPOConfig, GRPOTrainer
from trl.scripts.grpo import GRPOScriptArguments

from trainboost_cli.methods.method import Parts, check_choices
from trainboost_cli.methods.reinforcing import ReinforcingMethod
from trainboost_cli.terminal import say
from trainboost_kit.compat.tool_loop import take_turns_together, use_tools
from trainboost_kit.models.templates import accept_plain_text
from trainboost_kit.patching.attributes import replacing


@dataclass
class GrpoArguments(GRPOScriptArguments):
    tools: list[str] | None = None
    environment: str | None = None
    tool_timeout: float | None = None


class Grpo(ReinforcingMethod):
    name, config_class, trainer_class, script_class = "grpo", GRPOConfig, GRPOTrainer, GrpoArguments
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **ReinforcingMethod.curves,
        "Tool calls in an episode": ("tools/call_frequency",),
        "Share of tool calls that failed": ("tools/failure_frequency",),
    }

    @property
    def update_flags(self) -> list[str]:
        return [name for name in super().update_flags if name != "tool_timeout"]

    def check(self, script: GrpoArguments, args: GRPOConfig, is_evaluated: bool) -> None:
        super().check(script, args, is_evaluated)
        check_choices(args, "loss_type", "importance_sampling_level", "multi_objective_aggregation")

    def functions(self, script: GrpoArguments, args: GRPOConfig, rows: Any, processor: Any) -> list[Callable[..., Any]]:
        if self.toolbox and (schemas := self.toolbox.schemas):
            self.toolbox.prepare(processor)
            render = partial(processor.apply_chat_template, [{"role": "user", "content": "?"}], tokenize=False)
            if render(tools=schemas) == render():
                say("This chat template doesn't list the tools, so the model knows only what the prompts say of them.")
        return super().functions(script, args, rows, processor)

    def _trainer(self, parts: Parts, **more: Any) -> Trainer:
        if not (toolbox := self.toolbox):
            return super()._trainer(parts, **more)
        tokenizer = getattr(parts.processor, "tokenizer", None)
        if tokenizer is not None and not hasattr(parts.model.config, "text_config"):  # TRL would look for its tower
            tokenizer.chat_template = parts.processor.chat_template
            parts = parts._replace(processor=accept_plain_text(tokenizer))
        warnings.filterwarnings("ignore", "You are using 'environment_factory'")  # which the user never typed
        # TRL would render prompts too with its own template for results, which may keep earlier turns' reasoning.
        with replacing(parts.processor, "chat_template", template := toolbox.prepare(parts.processor)):
            trainer = super()._trainer(parts, tools=toolbox.functions, environment_factory=toolbox.environment, **more)
        use_tools(trainer, toolbox.tools_of, template)
        if parts.args.world_size > 1 and not parts.args.use_vllm:
            take_turns_together(trainer)
        trainer.async_loop = toolbox.loop
        return trainer


METHOD = Grpo()
