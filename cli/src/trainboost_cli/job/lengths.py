"""How long a row may be: as long as the model's context, unless the user says otherwise."""

from transformers import PreTrainedConfig

from trainboost_cli.job.arguments import Job

# Their positions begin after the padding token's number.
_OFFSET_POSITIONS = ("roberta", "camembert", "longformer", "mpnet", "data2vec-text", "ibert", "luke", "xmod", "esm")


def settle_max_length(job: Job, config: PreTrainedConfig) -> str | None:
    """Gives a note, if the user's value can't be kept."""
    args, config = job.args, config.get_text_config()
    context = _context(config)
    is_unbounded = getattr(config, "rope_parameters", None) or not getattr(config, "position_biased_input", True)
    job.positions = None if is_unbounded else context
    if job.data_rules == 1 or not hasattr(args, "max_length"):
        return None
    is_chosen = "max_length" not in job.left_to_data
    if not (is_chosen or getattr(args, "packing", False)):
        args.max_length = context
    if job.positions and (args.max_length or job.positions + 1) > job.positions:
        args.max_length = job.positions
        return f"--max_length is {job.positions:,}, since the model has no more positions." if is_chosen else None
    return None


def _context(config: PreTrainedConfig) -> int | None:
    """None for a model that states none, as a recurrent one may."""
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(context, int) or context < 1:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(context, int(rope["factor"] * rope.get("original_max_position_embeddings", context)))
    if not rope and any(name in config.model_type for name in _OFFSET_POSITIONS):
        return context - (config.pad_token_id or 0) - 1
    return context
