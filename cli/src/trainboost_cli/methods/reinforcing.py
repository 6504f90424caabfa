"""What the methods share that score their completions with rewards."""

from collections.abc import Callable, Mapping
from inspect import iscoroutinefunction
from typing import Any, ClassVar

from transformers import Trainer, TrainingArguments
from trl import ScriptArguments

from trainboost import ConfigurationError
from trainboost_cli.methods import reward_functions
from trainboost_cli.methods.method import OtherModel, Parts, Passes
from trainboost_cli.methods.online import OnlineMethod, with_own_columns
from trainboost_cli.methods.reward_tokens import RewardTokenizer
from trainboost_cli.terminal import say
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_kit.models.saved import SavedModel


class ReinforcingMethod(OnlineMethod):
    task = "prompts and columns"
    least_loss = 1.0
    figures: ClassVar[Mapping[str, str]] = {
        "reward": "reward",
        "completion length": "completions/mean_length",
        "skipped": "skipped_backward",
    }
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "Reward": ("reward",),
        "Each reward": ("rewards/*/mean",),
        "Share of groups whose rewards are all equal": ("frac_reward_zero_std",),
        "Share of completions that needed no backward": ("skipped_backward",),
        "Completion length, in tokens": ("completions/mean_length",),
        "Share of completions that were cut off": ("completions/clipped_ratio",),
        "KL divergence from the reference": ("kl",),
        "Entropy": ("entropy",),
    }

    @property
    def _environment_reward(self) -> Callable[..., Any] | None:
        return getattr(self.toolbox and self.toolbox.environment, "get_reward", None)

    def check(self, script: ScriptArguments, args: TrainingArguments, is_evaluated: bool) -> None:
        count = len(script.reward_funcs or ()) + bool(script.reward_model_name_or_path)
        if not count and not self._environment_reward:
            raise ConfigurationError(
                "Nothing scores the completions. Add --reward_funcs, with file.py:function or one of "
                f"{', '.join(reward_functions.BUILT_IN)}; or add --reward_model_name_or_path."
            )
        if args.reward_weights is not None and len(args.reward_weights) != count:
            raise ConfigurationError(
                f"--reward_weights has {len(args.reward_weights)} values for {count} rewards. "
                "Give one for each, that of a reward model first."
            )
        if args.remove_unused_columns:
            raise ConfigurationError("--remove_unused_columns would take their columns from the rewards. Drop it.")
        group = args.num_generations_eval or args.num_generations
        if is_evaluated and args.per_device_eval_batch_size * args.world_size % group:
            raise ConfigurationError(
                f"Held-out prompts get {group} completions each, so --per_device_eval_batch_size, times the ranks, "
                f"must be a multiple of {group}. Change it, or --num_generations_eval."
            )

    def passes(self, args: TrainingArguments) -> Passes:
        rollouts, prompts = (args.generation_batch_size // each for each in (args.world_size, args.num_generations))
        return Passes(has_reference=args.beta != 0, rollouts=rollouts, prompts=prompts)

    def other_models(self, script: ScriptArguments, args: TrainingArguments) -> dict[str | None, OtherModel]:
        if not (name := script.reward_model_name_or_path):
            return {}
        check_model_path(name)
        with explaining_load(name, "--reward_model_name_or_path"):
            saved = SavedModel(name, args.trust_remote_code)
            if not saved.is_classifier or saved.config.num_labels != 1:
                raise ConfigurationError(
                    f"{name} is no reward model, which gives a text one score. Train one with `trainboost reward`."
                )
        return {None: OtherModel(saved, {})}

    def functions(
        self, script: ScriptArguments, args: TrainingArguments, rows: Any, processor: Any
    ) -> list[Callable[..., Any]]:
        names, row = script.reward_funcs or [], next(iter(with_own_columns(rows)[0]))
        tokenizer = getattr(processor, "tokenizer", processor)
        functions = [reward_functions.load(name) for name in names]
        functions = [reward_functions.with_reasoning(each, tokenizer, args.chat_template_kwargs) for each in functions]
        tried, environment, schemas = list(zip(names, functions, strict=True)), None, []
        if row.get("tools"):
            say(
                "The column 'tools' goes only to the rewards. "
                "A prompt shows the tools that the model can call, which `trainboost grpo` takes as --tools."
            )
        if self.toolbox:
            (environment, row["prompt"]), schemas = self.toolbox.start(row), self.toolbox.schemas
        if (score := self._environment_reward) and not iscoroutinefunction(score):
            tried.append((score.__qualname__, lambda prompts, **unused: [score(environment)] * len(prompts)))
        for name, function in tried:
            count, steps = args.num_generations, args.max_steps
            reward_functions.try_out(name, function, row, tokenizer, count, steps, environment, schemas)
        return functions

    def build(self, parts: Parts) -> Trainer:
        is_plain = isinstance(next(iter(parts.train))["prompt"], str)
        rewards: list[tuple[Any, Any]] = [
            (model, RewardTokenizer(tokenizer, model, is_plain)) for model, tokenizer in parts.other_models.values()
        ]
        rewards += [(function, None) for function in parts.functions]
        scorers, tokenizers = ([each[at] for each in rewards] for at in range(2))
        return self._trainer(parts, reward_funcs=scorers, reward_processing_classes=tokenizers)
