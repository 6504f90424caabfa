"""What a run says as it ends: its totals and what to try next, or how to make it fit."""

from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote
from typing import Any

from accelerate.utils import gather_object

from trainboost_cli import machine
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.yaml_values import listed
from trainboost_cli.memory.fitting import smallest_microbatches
from trainboost_cli.run import output
from trainboost_cli.run.meter import Meter
from trainboost_cli.terminal import say

_REPEATED = ("memory_budget", "tools", "environment", "tool_timeout", "max_tool_calling_iterations")


def print_totals(job: Job, values: Mapping[str, Any], meter: Meter, page: Path) -> None:
    folder, work = Path(job.args.output_dir), meter.total()
    peak, ranks = max(gather_object([machine.peak_memory(job.args.device)])), job.args.world_size
    together, fullest = (f" on {ranks} ranks together", " on the fullest rank") if ranks > 1 else ("", "")
    speed = f"Speed: {work.tokens / work.seconds:,.0f} tokens/s{together}"
    say(speed if work.tokens else "The run was finished already, so no step was taken.")
    say(f"Peak memory: {peak / 1e9:.2f} GB{fullest}")
    say(f"Report: {page}")
    # These name code to run, or limits, which are not saved with the model.
    flags = "".join(f" --{key} {join(map(str, listed(values[key])))}" for key in _REPEATED if values.get(key))
    flags += (
        f" --max_new_tokens {job.args.max_completion_length}" if job.toolbox and job.args.max_completion_length else ""
    )
    data = next(iter(job.eval_data), "HELD_OUT_FILE")
    asked = f"--prompts {quote(data)}" if values.get("environment") else '--prompt "..."'  # `reset` may need columns
    use = f"Try it: trainboost generate --model {quote(str(folder))}{flags} {asked}"
    if job.method.scores == 1:
        use = f"Use it: trainboost grpo --reward_model_name_or_path {quote(str(folder))} ..."
    say(f"Saved to {folder}. {use}")
    say(f"Did it get better? {_evaluate_command(job, folder, data)}{flags}")


def _evaluate_command(job: Job, folder: Path, data: str) -> str:
    """An adapter is compared with its base unasked, and a new head has nothing to be compared with."""
    has_rival = not (job.method.scores or (job.model.use_peft and not job.adapter))
    models = [*[job.model_name] * has_rival, str(folder)]
    metrics = ["--metric", *job.metric] if job.metric else []
    return join(["trainboost", "evaluate", "--model", *models, "--data", data, *metrics])


def ways_to_save_memory(job: Job) -> str:
    args, model, smaller = job.args, job.model, smallest_microbatches(job)
    lengths = {flag: getattr(args, flag, None) for flag in ("max_length", "max_completion_length")}
    if job.longest_row and lengths["max_length"]:
        lengths["max_length"] = min(job.longest_row, args.max_length)
    ways = {
        f"{smaller}, for the same rows in each step": smaller,
        "--activation_checkpointing true, which learns the same": not args.activation_checkpointing,
        "--activation_budget SIZE, or a smaller one, which learns the same": job.accel != "none",
        **{f"a --{flag} below {length}": length for flag, length in lengths.items()},
        "--use_peft, to train an adapter alone": not model.use_peft,
        "--load_in_4bit, to quantise the weights": model.use_peft and not (model.load_in_4bit or job.memory_budget),
        "--memory_budget SIZE, to leave the weights on disk": model.use_peft and not job.memory_budget,
    }
    advice = "".join(f"\n  {way}" for way, helps in ways.items() if helps)
    last = output.last_checkpoint(Path(args.output_dir))
    back = f" Add --resume_from_checkpoint to go on from {last}." if last else ""
    return f"The run is out of memory. Try one of:{advice}\n`trainboost plan` shows what fits.{back}"
