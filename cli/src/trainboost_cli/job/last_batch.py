"""The rows that don't fill an epoch's last batch, where the trainer skips those."""

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_kit.data.data_loss import ACCEPT, MAX_LOST_SHARE


def check_last_batch(job: Job, rows: int, lost_share: float, is_stream: bool) -> str | None:
    """Returns a note on the skipped rows. If no epoch trains them, they count as lost, on top of `lost_share`."""
    args, prompts = job.args, job.method.passes(job.args).prompts
    size = prompts or args.dataloader_drop_last * args.per_device_train_batch_size * args.world_size
    if not size or rows < size or not (skipped := rows % size):  # no batch at all is an error of its own
        return None
    unit = "blocks" if getattr(args, "packing", False) else "rows"
    cause = f"prompts go {size} at a time" if prompts else f"--dataloader_drop_last takes only whole batches of {size}"
    is_too_much = job.limits_loss and skipped / rows + lost_share > MAX_LOST_SHARE
    if is_too_much and _are_never_trained(job, rows - skipped, is_stream):
        cure = f"Choose a batch that divides {rows:,}" + ("" if prompts else ", or drop that flag")
        raise ConfigurationError(
            f"{skipped:,} of {rows:,} {unit} would never be trained, as {cause}. {cure}. "
            f"In all, over {MAX_LOST_SHARE:.0%} of the data is lost. {ACCEPT}"
        )
    return f"skipped in each epoch: {skipped:,} {unit}, as {cause}"


def _are_never_trained(job: Job, in_epoch: int, is_stream: bool) -> bool:
    """A run that --max_steps ends early isn't meant to see every row, and a shuffled epoch skips others each time."""
    args = job.args
    if job.method.generates or is_stream:
        is_shuffled = getattr(args, "shuffle_dataset", False)
    else:
        is_shuffled = args.train_sampling_strategy != "sequential"
    if args.max_steps <= 0:
        return args.num_train_epochs <= 1 or not is_shuffled
    uses = (getattr(args, "num_generations", None) or 1) * getattr(args, "num_iterations", 1)
    in_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return not is_shuffled and args.max_steps * in_step > in_epoch * uses
