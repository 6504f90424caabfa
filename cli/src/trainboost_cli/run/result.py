"""Writes the files that go with the trained weights, and checks before step 1 that they can be saved."""

import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.loading import Inputs
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.run.origin import check_origin, record_origin
from trainboost_cli.run.output import CARD, NoRoomError
from trainboost_cli.terminal import say
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.host.memory import format_size
from trainboost_kit.models.classifiers import labels_of
from trainboost_kit.models.files import copy_processor, hub_arguments
from trainboost_kit.models.generation import NotFiniteError, make_savable, require_finite
from trainboost_kit.models.templates import save_default_kwargs
from trainboost_kit.models.training_record import DIVERGED_ADVICE, PROBE_TEXT, LogitSample, PromptForm, TrainingRecord
from trainboost_kit.patching.probing import evaluating

_GENERATED_CARD = b"generated_from_trainer"
_PROBED_TOKENS = 16


def prompt_form(job: Job, inputs: Inputs) -> PromptForm | None:
    """How the data's prompts are formatted. Plain text and tokens have none, so the model's earlier form is kept."""
    first = next(iter(inputs.splits.train))
    if isinstance(first.get("prompt"), str):
        return "lines" if inputs.splits.is_question_and_answer else "plain"
    if "tools" in first:
        return "chat"
    saved = job.adapter.training if job.adapter else TrainingRecord.of(job.model_name, **hub_arguments(inputs.source))
    return saved.prompt_form


class ResultWriter(TrainerCallback):
    """Adds these files to each checkpoint too, since any of them may be what is shipped."""

    def __init__(self, job: Job, inputs: Inputs, trainer: Trainer) -> None:
        self._job, self._trainer, self._model = job, trainer, causal_lm(trainer.model)
        provides = inputs.framework.provides if inputs.framework else lambda capability: False
        # Only a plugin records how it quantised the base, and `merge` would take any other for the wrong one.
        is_repeatable = provides(Capability.QUANTIZED_WEIGHTS) or not getattr(self._model, "is_quantized", False)
        self._has_logits = is_repeatable and not (provides(Capability.PIPELINE_STAGES) or job.method.scores)
        before, rows = (each.get_text_config().vocab_size for each in (inputs.config, self._model.config))
        self.record = TrainingRecord(prompt_form=prompt_form(job, inputs), vocabulary=None if rows == before else rows)
        self.record.labels = labels_of(inputs.config) if job.method.scores else None
        self.record.takes_pairs = "text_pair" in (inputs.splits.train.column_names or ())
        record_origin(self.record, job, inputs)
        if job.model.use_peft:  # stock PEFT opens the base by it
            trainer.model.active_peft_config.revision = self.record.revision
        self.template_kwargs, self._hub = inputs.splits.template_kwargs, hub_arguments(inputs.source)
        self._takes_pictures = bool(getattr(inputs.config, "vision_config", None))
        self._runs_alone = not (provides(Capability.PIPELINE_STAGES) or job.args.fsdp or job.args.deepspeed)
        say(make_savable(self._model))
        card = Path(job.args.output_dir, CARD)
        is_replaced = job.overwrite and card.is_file() and _GENERATED_CARD in card.read_bytes()
        if card.exists() and not is_replaced:  # it may be the user's, or have their edits
            trainer.create_model_card = lambda *args, **kwargs: None
        trainer.add_callback(self)

    def check_savable(self) -> None:
        """Raise if the result couldn't be saved: try the tokenizer and config, and check the disk's free space."""
        args, parts = self._job.args, {"tokenizer": self._trainer.processing_class, "config": self._model.config}
        if not args.should_save:
            return
        if self._job.model.use_peft:
            parts["config"] = self._trainer.model.active_peft_config
        with tempfile.TemporaryDirectory() as folder:
            for name, part in parts.items():
                try:
                    part.save_pretrained(folder)
                except (ValueError, TypeError) as error:
                    cause = " ".join(str(error).split())
                    raise ConfigurationError(
                        f"The model's {name} can't be saved: {cause} Correct that first."
                    ) from None
        weights = sum(each.numel() * each.itemsize for each in self._trainer.model.parameters() if each.requires_grad)
        copies = 1 if args.save_strategy == "no" else 2 if args.save_only_model or args.optim == "sgd" else 3
        if (needed := copies * weights) > (free := shutil.disk_usage(args.output_dir).free):
            raise NoRoomError(
                f"The result{' and a checkpoint' if copies > 1 else ''} will take {format_size(needed)} or more, but "
                f"the disk of {args.output_dir} has {format_size(free)} free. Free some, or choose another --output."
            )

    def check_start(self, resume: Path | None) -> None:
        """Raise if the base differs from the one the checkpoint or adapter was trained on. Call it on all ranks."""
        job, saved = self._job, self._job.adapter
        if resume:
            check_origin(resume, self.record, job.model.model_name_or_path)
        sample = saved and saved.training.logits
        is_rounded_anew = job.model.load_in_4bit and not (saved and saved.record)
        if saved and sample and self._has_logits and not is_rounded_anew:
            with evaluating(self._trainer.model):
                difference = sample.difference(self._trainer.model, self._forward, self._is_float32)
            if difference == "base":
                saved.refuse_base("its logits differ")

    def sample_logits(self) -> None:
        """Record a few logits after training, on every rank. NaN is an error, and any other failure is a warning."""
        tokenizer, model = tokenizer_of(self._trainer.processing_class), self._trainer.model
        try:
            if self._job.model.use_peft and self._has_logits:
                self.record.logits = LogitSample.of(model.eval(), self._forward, tokenizer, self._is_float32)
            elif self._runs_alone:  # no loss has followed the last update
                with evaluating(model):
                    logits = self._forward(torch.tensor([tokenizer(PROBE_TEXT)["input_ids"][:_PROBED_TOKENS]]))
                require_finite(logits, "The trained model", DIVERGED_ADVICE)
        except NotFiniteError:
            raise
        except Exception as error:
            warnings.warn(f"The trained model's logits can't be checked or recorded: {error}", stacklevel=1)

    @property
    def _is_float32(self) -> bool:
        args = self._job.args
        has_tf32 = args.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return self._job.model.dtype == "float32" and not (args.bf16 or args.fp16 or has_tf32)

    def _forward(self, tokens: Tensor) -> Tensor:
        with self._trainer.accelerator.autocast():
            return self._model(input_ids=tokens.to(self._job.args.device), use_cache=False).logits

    def write(self, folder: Path) -> None:
        if self._job.model.use_peft and not self._job.method.scores:  # PEFT saves none
            self._model.generation_config.save_pretrained(folder)
        if self.template_kwargs:
            save_default_kwargs(folder, self.template_kwargs)
        if self._takes_pictures:
            if self._job.adapter:
                copy_processor(folder, self._job.adapter.name)
            copy_processor(folder, self._job.model.model_name_or_path, **self._hub)
        self.record.write(folder)

    def on_checkpoint(self, folder: Path) -> None:
        if self._job.args.should_save:
            self.write(folder)
