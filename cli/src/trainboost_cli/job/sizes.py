"""The job's model with no weights: its shapes, and how much of it trains."""

from copy import deepcopy

from transformers import PreTrainedConfig

from trainboost_cli.job.arguments import Job
from trainboost_kit.models.footprint import Footprint


def footprint_of(job: Job, config: PreTrainedConfig) -> Footprint:
    """Made once for each job, after any rows are read."""
    if job.footprint is None:
        if job.add_tokens and job.reader.vocabulary:
            (config := deepcopy(config)).get_text_config().vocab_size = job.reader.vocabulary
        job.footprint = Footprint.of_job(config, job.peft_config(), job.args.trust_remote_code, job.has_pictures)
    return job.footprint


def describe_trained(footprint: Footprint) -> str:
    trained, total = footprint.trained, footprint.model.num_parameters()
    if footprint.peft_config is None:
        return f"trained weights: {trained:,}, in full fine-tuning"
    return f"trained weights: {trained:,} of {total:,} ({trained / total:.2%}), in an adapter"
