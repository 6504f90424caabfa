"""Checks that a checkpoint belongs to this job. The trainer would resume any, whatever its model and data."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import TrainerCallback

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cli.credentials import without_secrets
from trainboost_cli.job.adapter import SHAPE_FLAGS, comparable
from trainboost_cli.job.arguments import Job, cpu_precision, is_on_cpu
from trainboost_cli.job.loading import Inputs
from trainboost_cli.job.precision import PRODUCTS, bfloat16_products, precision_of
from trainboost_cli.methods import DEFAULT, reward_functions
from trainboost_cli.report.summary import Summary
from trainboost_cli.run.learning import Learning
from trainboost_cli.run.origin import recorded_source
from trainboost_cli.run.output import JOB_RECORD, REFERENCE, find_resume
from trainboost_cli.terminal import say
from trainboost_kit.contracts.capabilities import RANKS_MANIFEST, Capability
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.host.files import write_atomic
from trainboost_kit.kernels import cpu
from trainboost_kit.models.classifiers import labels_of
from trainboost_kit.models.files import check_files

_PRECISION, _DATA_RULES = "the precision on a CPU", "the version of the rules for data"
_PRODUCTS = "how a CPU multiplies bfloat16"
_HAS_LEARNED, _REWARD_FAILED = "a step has changed the weights", "a reward function's error ended the run"
_REWARD_SOURCE, _REWARD_FILES = "the fingerprint of the rewards' code", "the fingerprint of the rewards' files"
_TOOL_FILES = "the fingerprint of the tools' files"
# What decides the batches, and what decides the update. Any other setting may change, and the change takes effect.
_BATCH_FLAGS = (
    *("max_length", "truncation_mode", "packing", "packing_strategy", "shuffle_dataset", "seed", "data_seed"),
    *("train_sampling_strategy", "dataloader_drop_last", "dataset_streaming"),
)
_UPDATE_FLAGS = (
    *("optim", "optim_args", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm", "loss_type"),
    *("label_smoothing_factor", "neftune_noise_alpha", "router_aux_loss_coef", "average_tokens_across_devices"),
    *("lora_dropout", "model_revision", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant"),
)
_METHOD, _LABELS, _HELD_OUT = "the method", "the labels", "the fingerprint of the held-out rows"
# These shape the saved state, so even --overwrite can't change them.
_FIXED = (_METHOD, _LABELS, "--optim", "--optim_args", "--lr_scheduler_type", "--learning_rate")
_EARLIER = "Resume from an earlier checkpoint."


def original_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a resumed run began with, where today's defaults may differ."""
    checkpoint = find_resume(values["resume_from_checkpoint"], Path(values["output_dir"] or "trainer_output"))
    if checkpoint is None:
        return {}
    saved = _read(checkpoint)
    precision = _original_precision(values, saved.get(_PRECISION)) if is_on_cpu(values) else {}
    return precision | recorded_source(checkpoint, values) | {"data_rules": saved.get(_DATA_RULES, 1)}


def original_products(job: Job) -> AbstractContextManager[None]:
    """Within it, a resumed run multiplies bfloat16 as it began to. Where it can't, this says so."""
    checkpoint = find_resume(job.args.resume_from_checkpoint, Path(job.args.output_dir))
    saved = _read(checkpoint) if checkpoint else {}
    if saved.get(_PRECISION) != precision_of(job) or not bfloat16_products(job, None):
        return nullcontext()
    began = saved.get(_PRODUCTS, "native" if cpu.has_bfloat16() else "float32")  # before int16, none was recorded
    if cpu.has_method(began) and not cpu.is_method_forced():
        return cpu.use_method(began)
    if began in cpu.METHODS and began != (now := cpu.bfloat16_method()):
        reason = f"{cpu.METHOD_VARIABLE} is set" if cpu.is_method_forced() else "This machine can't"
        say(
            f"The run of {checkpoint} multiplied bfloat16 {PRODUCTS[began]}. {reason}, so from here on it is "
            f"multiplied {PRODUCTS[now]}, which rounds differently."
        )
    return nullcontext()


def has_learned(checkpoint: Path | None) -> bool:
    return checkpoint is not None and _read(checkpoint).get(_HAS_LEARNED, True)


def allow_other_rewards(checkpoint: Path) -> None:
    """Let a resume change the reward functions, since an error in one has ended the run."""
    write_atomic(checkpoint / JOB_RECORD, json.dumps(_read(checkpoint) | {_REWARD_FAILED: True}, indent=2))


def _original_precision(values: Mapping[str, Any], began: dict[str, Any] | None) -> dict[str, Any]:
    """The precision that the run began with, unless the flags ask for another. The default differs between CPUs."""
    if began is None:  # where none is recorded, every CPU's default was float32
        return cpu_precision(values, "float32")
    asked = {"dtype": values["dtype"], "bf16": values["bf16"], "fp16": values["fp16"] or None}
    return began if all(value in (None, began[name]) for name, value in asked.items()) else {}


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / JOB_RECORD).read_bytes())
    except (OSError, ValueError):  # another program wrote the checkpoint
        return {}


def _check_complete(checkpoint: Path, job: Job, framework: AccelerationFramework | None) -> None:
    """Raise if a file is missing or damaged. The trainer would go on without it, and so train something else."""
    check_files(checkpoint, _EARLIER)
    if (checkpoint / RANKS_MANIFEST).exists():  # which lists its own files
        if not (framework and framework.provides(Capability.SEVERAL_RANKS)):
            ranks = json.loads((checkpoint / RANKS_MANIFEST).read_bytes()).get("ranks")
            raise ConfigurationError(
                f"{checkpoint} was saved as shards, by {ranks} ranks. Resume it with that run's --nproc and --accel, "
                "or in one process with --nproc 1."
            )
        parts = ["rng_state*.pth"]
    elif job.args.deepspeed or job.args.fsdp:  # their files have other names
        return
    else:
        weights = "adapter_model.safetensors" if job.model.use_peft else "model*.safetensors"
        parts = [weights, "optimizer.pt", "scheduler.pt", "rng_state*.pth"]
        if (checkpoint / "adapter_config.json").exists() != job.model.use_peft:
            kind, cure = ("a full model", "Drop") if job.model.use_peft else ("an adapter", "Add")
            raise ConfigurationError(f"{checkpoint} holds {kind}. {cure} --use_peft to resume it.")
    if getattr(job.args, "sync_ref_model", False) and job.data_rules > 1:  # earlier runs didn't save it
        parts.append(REFERENCE)
    if missing := [part.replace("*", "") for part in parts if not any(checkpoint.glob(part))]:
        raise ConfigurationError(
            f"{checkpoint} lacks {', '.join(missing)}, as it does under --save_only_model. "
            f"{_EARLIER} Or start a new run from its weights, with --model {checkpoint}."
        )


def check_adapter(checkpoint: Path, model: Model) -> None:
    """Raise if the adapter's settings changed. The trainer would load what fits, and scale it by the new ones."""
    if not (checkpoint / "adapter_config.json").exists() or causal_lm(model) is model:
        return
    saved = PeftConfig.from_pretrained(str(checkpoint))
    for flag, key in SHAPE_FLAGS.items():
        then, now = (comparable(getattr(each, key, None)) for each in (saved, model.active_peft_config))
        if then != now:
            raise ConfigurationError(
                f"For {checkpoint}, --{flag} gave {str(then)[:200]}, and now it gives {str(now)[:200]}. "
                "A resume can't change that: give that run's value."
            )


class JobRecord(TrainerCallback):
    """The job's settings, saved in each checkpoint. Only keys that both sides have are compared."""

    learning: Learning
    """Set before training, since the record also says whether a step has changed the weights."""

    def __init__(self, job: Job, summary: Summary | None, inputs: Inputs) -> None:
        self._job, self._framework = job, inputs.framework
        args, name = job.args, job.model_name
        self._facts: dict[str, object] = {"the model": f"{name} in 4 bits" if job.model.load_in_4bit else name}
        self._facts[_METHOD] = job.method.name
        if job.method.scores:
            self._facts[_LABELS] = labels_of(inputs.config)
        if inputs.functions:
            self._facts[_REWARD_SOURCE] = [*map(reward_functions.digest, inputs.functions)]
            self._facts[_REWARD_FILES] = reward_functions.digest_files(job.script.reward_funcs)
        if job.toolbox:
            self._facts[_TOOL_FILES] = reward_functions.digest_files(job.toolbox.names)
        self._settings: dict[str, object] = {_DATA_RULES: job.data_rules}
        if args.use_cpu:
            self._settings[_PRECISION] = precision_of(job)
        if products := bfloat16_products(job, self._framework):
            self._settings[_PRODUCTS] = products
        flags = (*_UPDATE_FLAGS, *(flag for flag in job.method.update_flags if flag not in _BATCH_FLAGS))
        if not args.ignore_data_skip:  # the trainer finds its place in the data by counting steps
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            self._facts["the number of rows in a step"], flags = batch, (*_BATCH_FLAGS, *flags)
            if summary:
                tokens = sum(length * count for length, count in summary.lengths.items())
                self._facts["the data"] = f"{summary.lengths.total():,} rows of {tokens:,} tokens"
                self._facts["the fingerprint of the data's tokens"] = summary.digest
            self._facts["the fingerprint of the pictures"] = inputs.splits.pictures_digest
            is_budgeted = self._framework and self._framework.provides(Capability.TOKEN_BUDGET_BATCHES)
            self._facts["the size of a batch"] = "in tokens" if is_budgeted else "in rows"
        if args.load_best_model_at_end and summary:  # figures on other rows can't be compared with the best
            self._facts[_HELD_OUT] = summary.held_out_digest
        if args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):  # these go on from the rate that they reached
            flags += ("learning_rate",)
        settings = vars(job.script) | vars(job.model) | vars(args)
        self._facts |= json.loads(
            json.dumps(without_secrets({f"--{flag}": settings.get(flag) for flag in flags}), default=str)
        )

    def check(self, checkpoint: Path) -> bool:
        """Raise unless this job can resume it. Returns whether the job has changed, as --overwrite allows."""
        _check_complete(checkpoint, self._job, self._framework)
        if saved := _read(checkpoint):
            saved.setdefault(_METHOD, DEFAULT)  # which was once the only one
        if _REWARD_FILES in saved:  # which covers the functions' own source, without its comments
            saved.pop(_REWARD_SOURCE, None)
        if saved.get(_REWARD_FAILED):
            saved.pop(_REWARD_FILES, None)
            saved.pop(_TOOL_FILES, None)  # one file may hold both
        different = [name for name, now in self._facts.items() if saved.get(name, now) != now]
        different = [_METHOD] if _METHOD in different else different  # all else follows from that
        lines = [f"{name} was {saved[name]}, and now it is {self._facts[name]}" for name in different]
        is_fixed = any(name in _FIXED for name in different)
        if different and (is_fixed or not self._job.overwrite):
            cure = "" if is_fixed else ", or add --overwrite to go on with these"
            raise ConfigurationError(
                f"For {checkpoint}, {'; '.join(lines)}. Resume with that run's flags{cure}. "
                f"To train further in another way, start a new run with --model {checkpoint}."
            )
        say("\n".join(f"For {checkpoint}, {line}." for line in lines))
        return bool(lines)

    def has_other_held_out(self, checkpoint: Path) -> bool:
        now = self._facts.get(_HELD_OUT)
        return _read(checkpoint).get(_HELD_OUT, now) != now

    def on_checkpoint(self, folder: Path) -> None:
        if self._job.args.should_save:
            facts = self._facts | self._settings | {_HAS_LEARNED: self.learning.has_learned}
            write_atomic(folder / JOB_RECORD, json.dumps(facts, indent=2))
