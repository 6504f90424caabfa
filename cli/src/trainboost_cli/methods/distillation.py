"""On-policy distillation."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel, Trainer
from trl import DistillationConfig, DistillationTrainer, ScriptArguments

from trainboost import ConfigurationError
from trainboost_cli.methods.method import OtherModel, Parts, Passes
from trainboost_cli.methods.online import OnlineMethod
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_kit.models.loading import require_language_model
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

    def other_models(self, script: ScriptArguments, args: DistillationConfig) -> dict[str | None, OtherModel]:
        """Several teachers come by the values of the column `teacher_id`, as do their options."""
        names, options = args.teacher_model_name_or_path, args.teacher_model_init_kwargs or {}
        if not isinstance(names, dict):
            names, options = {None: names} if names else {}, {None: options}
        elif unknown := sorted(options.keys() - names.keys()):
            raise ConfigurationError(f"--teacher_model_init_kwargs names '{unknown[0]}', which is no teacher. Drop it.")
        return {key: _teacher(name, dict(options.get(key, {})), args) for key, name in names.items()}

    def build(self, parts: Parts) -> Trainer:
        teachers = {key: model for key, (model, _) in parts.other_models.items()}
        for teacher in teachers.values():
            _fit_ends(teacher, parts.model.config.get_text_config().vocab_size)
        parts.args.teacher_model_init_kwargs = None  # used already; the trainer refuses them beside a loaded model
        return self._trainer(parts, teacher_model=teachers.get(None, teachers))


def _teacher(name: str, options: dict[str, object], args: DistillationConfig) -> OtherModel:
    check_model_path(name)
    revision = options.pop("revision", args.teacher_model_revision)
    is_trusted = bool(options.pop("trust_remote_code", args.trust_remote_code))
    with explaining_load(name, "--teacher_model_name_or_path"):
        saved = SavedModel(name, is_trusted, revision=str(revision) if revision else None)
        if saved.is_classifier:
            raise ConfigurationError(f"{name} scores whole texts, so it can't teach. Name a language model.")
        require_language_model(name, saved.config)
    return OtherModel(saved, options)


@torch.no_grad()
def _fit_ends(teacher: PreTrainedModel, rows: int) -> None:
    """Give it a plain head with the student's `rows`. The loss reads the head's weight, and would miss an adapter."""
    head, config = teacher.get_output_embeddings(), teacher.config.get_text_config()
    own, is_adapted = config.vocab_size, isinstance(head, BaseTunerLayer | AuxiliaryTrainingWrapper)
    if own == rows and not is_adapted:
        return
    weight, bias = head.weight, None if is_adapted else head.bias
    if is_adapted:  # it is linear, so its outputs show its weights
        units = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        bias = head(torch.zeros_like(units[:1]))[0]
        weight = (head(units) - bias).T.contiguous()
    fitted = nn.Linear(weight.shape[1], rows, bias is not None, device="meta")
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None:
            if rows > own:  # as unlikely as an average token
                values = torch.cat([values, values.mean(0, keepdim=True).expand(rows - own, *values.shape[1:])])
            setattr(fitted, name, nn.Parameter(values[:rows], requires_grad=False))
    teacher.set_output_embeddings(fitted)
    config.vocab_size, config.tie_word_embeddings, teacher.config.tie_word_embeddings = rows, False, False
    if rows > own:  # the student may sample a spare row
        teacher.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(max=own - 1))


METHOD = Distillation()
