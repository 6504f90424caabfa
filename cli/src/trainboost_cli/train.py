"""`trainboost train`."""

import os
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost.adapter_base import FILE_NAME as BASE_RECORD
from trainboost_cli import launch
from trainboost_cli.flags import job_parser, read_flags


def run(argv: list[str]) -> int:
    parser = job_parser("train", "Fine-tune a model with TRL's SFTTrainer and trainboost's plugins.")
    parser.add_argument("--eval_data", metavar="DATA", help="held-out data; its loss is shown before and after")
    parser.add_argument("--sample_prompt", metavar="TEXT", help="a prompt to answer before and after")
    launch.add_flags(parser)
    settings, trl_flags = read_flags(parser, argv)
    if ranks := launch.take_settings(parser, settings):
        return launch.run_ranks(ranks, argv)

    from accelerate.utils import gather_object

    from trainboost_cli import machine
    from trainboost_cli.job import make_job, read_values
    from trainboost_cli.loading import STOCK, build_trainer
    from trainboost_cli.meter import Meter

    job = make_job(read_values(settings, trl_flags))
    if job.memory_budget is not None and job.accel == STOCK:
        raise ConfigurationError("--memory_budget needs a plugin, so it can't go with --accel none. Drop one.")
    output = Path(job.args.output_dir)
    _check_writable(output)
    _check_not_mixed(output, job.model.use_peft)
    trainer, framework = build_trainer(job)
    say, device, meter = trainer.accelerator.print, job.args.device, Meter(trainer)
    autocast = " under bf16 autocast" if job.args.bf16 else " under fp16 autocast" if job.args.fp16 else ""
    say(f"Training {job.model.model_name_or_path} in {job.model.dtype}{autocast} on {machine.describe(device)}.")

    before = _snapshot(trainer, job, "Before training")
    if before:
        say(before)
    resume = job.args.resume_from_checkpoint
    trainer.train(resume_from_checkpoint=True if resume in ("true", "True") else resume)
    _save(trainer, output)
    report = str(framework.report()) if framework else "Nothing: this was a stock run."
    after = _snapshot(trainer, job, "After training")
    if job.args.push_to_hub:
        trainer.push_to_hub(dataset_name=job.script.dataset_name)

    work = meter.total()
    peak = max(gather_object([machine.peak_memory(device)]))
    several = job.args.world_size > 1
    say(f"\nAccelerated\n{textwrap.indent(report, '  ')}\n")
    if after:
        say(f"{before}\n{after}\n")
    say(f"Speed: {work.tokens / work.seconds:,.0f} tokens/s{f' on {job.args.world_size} ranks together' * several}")
    say(f"Peak memory: {peak / 1e9:.2f} GB{' on the fullest rank' * several}")
    budget = f" --memory_budget {job.memory_budget}" if job.memory_budget else ""
    say(f'Saved to {output}. Try it: trainboost generate --model {output}{budget} --prompt "..."')
    trainer.end()
    return 0


def _snapshot(trainer: Any, job: Any, title: str) -> str:
    from trainboost_cli.generate import answer

    lines = []
    if job.eval_data:
        lines.append(f"held-out loss: {trainer.evaluate()['eval_loss']:.3f}")
    if job.sample_prompt:
        text = answer(trainer.model, trainer.processing_class, job.sample_prompt, max_new_tokens=60)
        lines += [f"prompt: {' '.join(job.sample_prompt.split())}", f"answer: {' '.join(text.split())}"]
    return "\n  ".join([title, *lines]) if lines else ""


def _check_writable(output: Path) -> None:
    """Now, and not after hours of training."""
    existing = next(folder for folder in (output, *output.resolve().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigurationError(f"Can't write to {output}: {error.strerror}. Choose another --output.") from None


def _check_not_mixed(output: Path, use_peft: bool) -> None:
    """transformers would put an old adapter on top of new weights, or a new one on top of old weights."""
    kind, pattern = ("a whole model", "model*.safetensors") if use_peft else ("an adapter", "adapter_config.json")
    if any(output.glob(pattern)):
        raise ConfigurationError(f"{output} holds {kind} from another run. Choose another --output, or remove it.")


def _save(trainer: Any, output: Path) -> None:
    """Each file appears whole or not at all, and `trainer_state.json` last."""
    staging = output / ".saving"
    if trainer.args.should_save:
        shutil.rmtree(staging, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    trainer.save_model(str(staging))
    if trainer.args.should_save:
        trainer.state.save_to_json(str(staging / "trainer_state.json"))
        files = [path for path in staging.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == "trainer_state.json"):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            target = output / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        shutil.rmtree(staging)
        if not any(path.name == BASE_RECORD for path in files):
            (output / BASE_RECORD).unlink(missing_ok=True)  # an earlier run's, on another base
        if any(path.name == "model.safetensors.index.json" for path in files):
            (output / "model.safetensors").unlink(missing_ok=True)  # an earlier run's, which would load first
