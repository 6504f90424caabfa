"""DDP, FSDP, tensor, pipeline and expert parallel, under an unmodified trainer."""

from trainboost_distributed.shard_specs import whole_parameters

__all__ = ["whole_parameters"]
