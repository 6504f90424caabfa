"""The job's model with no weights: what it holds, and how much of it trains."""

from copy import deepcopy

from transformers import PreTrainedConfig

from trainboost_cli.job.arguments import Job
from trainboost_kit.models.footprint import Footprint


class JobFootprint(Footprint):
    def describe_trained(self) -> str:
        sizes = [(each.numel(), each.requires_grad) for each in self._model.parameters()]
        trained, total = sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)
        if self._peft_config is None:
            return f"trained weights: {trained:,}, in full fine-tuning"
        return f"trained weights: {trained:,} of {total:,} ({trained / total:.2%}), in an adapter"


def footprint_of(job: Job, config: PreTrainedConfig) -> JobFootprint:
    """Made once for each job, after its rows are read."""
    if job.footprint is None:
        if job.add_tokens:
            (config := deepcopy(config)).get_text_config().vocab_size = job.reader.vocabulary
        job.footprint = JobFootprint.of_job(config, job.peft_config(), job.args.trust_remote_code, job.has_pictures)
    return job.footprint
