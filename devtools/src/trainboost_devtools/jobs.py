"""A tiny training job on a saved model, run as a host would run it: in one process, or on each of several ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, Report
from trainboost_devtools.ranks import on_ranks
from trainboost_kit.patching.parity import TOLERANCE
from trainboost_kit.testing.models import padded_batch, random_examples, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, dense_twin, load_with, two_steps

_ARGUMENTS = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_grad_norm": 0.5}
# Not entropy and accuracy: the trainer averages those over microbatches, whose size the ranks change.
_COMPARED_LOGS = ("loss", "grad_norm", "aux_loss", "eval_loss")


@dataclass
class Outcome:
    logs: list[dict[str, float]]
    report: Report

    def calls(self) -> dict[str, int]:
        """How often each patch ran, by its name."""
        return {name: record.calls for plugin in self.report.values() for name, record in plugin.patches.items()}


@dataclass(frozen=True)
class TinyJob:
    """Two SGD steps with accumulation and clipping, on rows with unequal numbers of labels."""

    model: Path
    output: Path
    plugins: Mapping[str, Any] | None = None
    """What stands under `plugins:`. None is stock."""
    adapter: Callable[[], Any] = lambda: None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    examples: int = 32
    plain_trainer: bool = False
    twin_of: Mapping[str, Any] | None = None
    """For a stock job: load the weights that these plugins load, dequantised."""

    def but(self, **arguments: Any) -> Self:
        return replace(self, arguments={**self.arguments, **arguments})

    def build(self) -> tuple[Any, AccelerationFramework | None]:
        framework = None if self.plugins is None else AccelerationFramework({"plugins": self.plugins})
        kind = TrainingArguments if self.plain_trainer else SFTConfig
        arguments = two_steps(**{"output_dir": str(self.output), **_ARGUMENTS, **self.arguments})
        args, adapter = kind(**arguments), self.adapter()
        model = dense_twin(self.model, {"plugins": self.twin_of}) if self.twin_of else load_with(self.model, framework)
        if framework:
            model, (adapter,) = framework.augmentation(model, args, modifiable_args=(adapter,))
        rows = Dataset.from_list(random_examples(self.examples, prefix=3))
        data = {"train_dataset": rows, "eval_dataset": rows.select(range(8)), "processing_class": tiny_tokenizer()}
        if self.plain_trainer:
            set_seed(args.seed)
            trainer = Trainer(get_peft_model(model, adapter) if adapter else model, args, padded_batch, **data)
        else:
            trainer = SFTTrainer(model, args, peft_config=adapter, **data)
        if framework:
            framework.prepare(trainer)
        return trainer, framework

    def run(self, resume: bool | str = False) -> Outcome:
        trainer, framework = self.build()
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        return Outcome(trainer.state.log_history, framework.report() if framework else Report())

    def alone(self, ranks: int) -> Self:
        """The stock job of one CPU process that takes the same batches."""
        steps = two_steps(**self.arguments)["gradient_accumulation_steps"] * ranks
        quantization = {"peft": self.plugins["peft"]} if self.plugins and "peft" in self.plugins else None
        stock = replace(self, plugins=None, twin_of=quantization, output=self.output.with_name("stock"))
        return stock.but(gradient_accumulation_steps=steps, use_cpu=True)

    def saved(self) -> dict[str, Tensor]:
        return load_file(next(self.output.glob("*model.safetensors")))


def assert_like_one_process(job: TinyJob, ranks: int) -> list[Outcome]:
    """Logs and saved updates equal those of one stock process, and the files open in stock libraries."""
    # First, because on a simulated GPU no process can fork after a backward pass.
    outcomes = on_ranks(ranks, job.run) if ranks > 1 or "distributed" in str(job.plugins) else [job.run()]
    stock = job.alone(ranks)
    trainer, _ = stock.build()
    trainer.save_model()
    start = stock.saved()
    trainer.train()
    trainer.save_model()
    assert_same_logs(outcomes[0].logs, trainer.state.log_history)
    assert outcomes[0].logs[-1].get("num_tokens") == trainer.state.log_history[-1].get("num_tokens")
    ours, theirs = ({name: each - start[name] for name, each in run.saved().items()} for run in (job, stock))
    assert_parity(ours, theirs)
    if job.adapter() is None:
        _, problems = AutoModelForCausalLM.from_pretrained(job.output, output_loading_info=True)
        assert not any(problems.values()), problems
        assert (job.output / "config.json").read_text() == (stock.output / "config.json").read_text()
    elif stock.twin_of is None:
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(job.model), job.output)
    return outcomes


def assert_same_logs(ours: list[dict[str, float]], stock: list[dict[str, float]]) -> None:
    compared = [[{key: each[key] for key in _COMPARED_LOGS if key in each} for each in logs] for logs in (ours, stock)]
    assert any("grad_norm" in each for each in compared[1])
    torch.testing.assert_close(*compared, rtol=TOLERANCE, atol=0)
