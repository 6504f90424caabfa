"""How long a row may be: as long as the model's context, unless the user says otherwise."""

from transformers import PreTrainedConfig

from trainboost_cli.job.arguments import Job
from trainboost_kit.models.files import context_length, count_positions


def choose_max_length(job: Job, config: PreTrainedConfig) -> str | None:
    """Set `max_length` from the model's context. Returns a note if the user's value had to be lowered."""
    args, config = job.args, config.get_text_config()
    context = context_length(config)
    teachers = [saved.config.get_text_config() for saved, _ in job.other_models.values() if not saved.is_classifier]
    job.positions = min(filter(None, map(count_positions, [config, *teachers])), default=None)
    if job.data_rules == 1 or not hasattr(args, "max_length"):
        return None
    is_chosen = "max_length" not in job.left_to_data
    if not (is_chosen or getattr(args, "packing", False)):
        args.max_length = context
    if job.positions and (args.max_length or job.positions + 1) > job.positions:
        args.max_length = job.positions
        return f"--max_length is {job.positions:,}, since the model has no more positions." if is_chosen else None
    return None


def cure_for_length(job: Job) -> str:
    is_full = job.args.max_length == job.positions
    return "Shorten those rows: the model has no more positions." if is_full else "Raise it."
