"""On-policy distillation."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import Trainer
from trl import DistillationConfig, DistillationTrainer, ScriptArguments

from trainboost import ConfigurationError
from trainboost_cli.methods.method import OtherModel, Parts, Passes
from trainboost_cli.methods.online import OnlineMethod
from trainboost_kit.host.commands import check_model_path, explaining_load
from trainboost_kit.models.saved import SavedModel


class Distillation(OnlineMethod):
    name, config_class, trainer_class, task = "distillation", DistillationConfig, DistillationTrainer, "prompts"
    curves: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "Divergence from each teacher": ("teacher/*/jsd",),
        "Entropy": ("entropy",),
        "Completion length, in tokens": ("completions/mean_length",),
    }

    def check(self, script: ScriptArguments, args: DistillationConfig, is_evaluated: bool) -> None:
        if not args.teacher_model_name_or_path:
            raise ConfigurationError("No teacher was named. Add --teacher_model_name_or_path.")

    def passes(self, args: DistillationConfig) -> Passes:
        rollouts = args.per_device_train_batch_size * args.gradient_accumulation_steps
        return Passes(rollouts=rollouts, prompts=rollouts * args.world_size)

    def other_models(
        self, script: ScriptArguments, args: DistillationConfig, vocabulary: int
    ) -> dict[str | None, OtherModel]:
        """Several teachers come by the values of the column `teacher_id`, as do their options."""
        names, options = args.teacher_model_name_or_path, args.teacher_model_init_kwargs or {}
        if not isinstance(names, dict):
            names, options = {None: names} if names else {}, {None: options}
        elif unknown := sorted(options.keys() - names.keys()):
            raise ConfigurationError(f"--teacher_model_init_kwargs names '{unknown[0]}', which is no teacher. Drop it.")
        return {key: _teacher(name, dict(options.get(key, {})), args, vocabulary) for key, name in names.items()}

    def build(self, parts: Parts) -> Trainer:
        teachers = {key: model for key, (model, _) in parts.other_models.items()}
        parts.args.teacher_model_init_kwargs = None  # used already; the trainer refuses them beside a loaded model
        return self._trainer(parts, teacher_model=teachers.get(None, teachers))


def _teacher(name: str, options: dict[str, object], args: DistillationConfig, vocabulary: int) -> OtherModel:
    check_model_path(name)
    revision = options.pop("revision", args.teacher_model_revision)
    is_trusted = bool(options.pop("trust_remote_code", args.trust_remote_code))
    with explaining_load(name, "--teacher_model_name_or_path"):
        saved = SavedModel(name, is_trusted, revision=str(revision) if revision else None)
        if saved.is_classifier:
            raise ConfigurationError(f"{name} scores whole texts, so it can't teach. Name a language model.")
    if (own := saved.training.vocabulary or saved.config.get_text_config().vocab_size) != vocabulary:
        raise ConfigurationError(
            f"The teacher {name} has {own:,} tokens, and the student {vocabulary:,}. "
            "Their probabilities are compared token by token, so choose a teacher with the student's tokenizer."
        )
    return OtherModel(saved, options)


METHOD = Distillation()
