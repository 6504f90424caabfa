"""The sections' options, and the layout that they add up to."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, PositiveFloat, PositiveInt

from trainboost import ConfigurationError
from trainboost.options import Options


def _known_float(name: str) -> str:
    dtype = getattr(torch, name, None)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError("it must name a floating-point dtype, such as bfloat16")
    return name


FloatName = Annotated[str, AfterValidator(_known_float)]
ComputeName = Literal["float64", "float32", "bfloat16", "float16"]


def as_dtype(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None


class DdpOptions(Options):
    bucket_cap_mb: PositiveFloat = 25
    """MiB of gradients in one all-reduce."""
    reduce_dtype: FloatName | None = None
    """The dtype in which gradients are reduced. By default, their own."""


class FsdpOptions(Options):
    param_dtype: ComputeName | None = None
    """The dtype of forward and backward. Shards and the optimizer keep the dtype that the model was loaded in."""
    reduce_dtype: FloatName | None = None
    """The dtype in which gradients are reduced. By default, their own."""
    buffer_dtype: ComputeName | None = None
    """The dtype of float buffers, apart from rotary frequencies."""
    full_precision_modules: list[str] = []  # noqa: RUF012
    """Modules that are never cast, by the end of their names, such as `input_layernorm`."""
    reshard_after_forward: bool = True
    """If false, a layer stays whole until its backward: one gather less, and more memory."""
    cpu_offload: bool = False
    """Keep shards, their gradients and the optimizer on the CPU."""


class TensorParallelOptions(Options):
    degree: PositiveInt = 2
    """How many ranks each attention, MLP and vocabulary is split among."""


class PipelineParallelOptions(Options):
    stages: PositiveInt = 2
    """How many ranks the layers are split among."""
    microbatches: PositiveInt | Literal["auto"] = "auto"
    """How many parts the stages' batches are cut into, if they have the rows. By default, four for each stage."""


@dataclass(frozen=True)
class ParallelLayout:
    """The ranks beyond these degrees are data-parallel: sharded under `fsdp`, and replicated otherwise."""

    ddp: DdpOptions | None = None
    fsdp: FsdpOptions | None = None
    tensor_parallel: TensorParallelOptions | None = None
    pipeline_parallel: PipelineParallelOptions | None = None
    ep_degree: int = 1

    @property
    def tp_degree(self) -> int:
        return self.tensor_parallel.degree if self.tensor_parallel else 1

    @property
    def stages(self) -> int:
        return self.pipeline_parallel.stages if self.pipeline_parallel else 1

    @property
    def splits(self) -> dict[str, int]:
        """The keys that give ranks different parts of the model to compute, with their degrees."""
        degrees = {"tensor_parallel": self.tp_degree, "pipeline_parallel": self.stages, "ep_degree": self.ep_degree}
        return {key: degree for key, degree in degrees.items() if degree > 1}

    @property
    def sharded_by(self) -> str | None:
        """The first key that shards the model, or None if every rank holds all of it."""
        return next(iter(self.splits), "fsdp" if self.fsdp else None)

    def __post_init__(self) -> None:
        used = {*self.splits, *(key for key in ("ddp", "fsdp") if getattr(self, key))}
        for pair in _UNSUPPORTED_PAIRS:
            if used.issuperset(pair):
                raise ConfigurationError(f"'{pair[0]}' and '{pair[1]}' don't work together. Remove one of them.")
        microbatches = self.pipeline_parallel.microbatches if self.pipeline_parallel else "auto"
        if microbatches != "auto" and microbatches < self.stages:
            raise ConfigurationError(f"{self.stages} stages need as many microbatches or more. Raise 'microbatches'.")

    def check_ranks(self, ranks: int) -> None:
        needed = self.tp_degree * self.stages * self.ep_degree
        if ranks % needed:
            asked = " and ".join(f"'{key}' of {degree}" for key, degree in self.splits.items())
            raise ConfigurationError(
                f"With {asked}, the ranks must be a multiple of {needed}, but there {'is' if ranks == 1 else 'are'} "
                f"{ranks}. Launch with --nproc {needed} or torchrun, or change the degree."
            )


_UNSUPPORTED_PAIRS = (
    ("ddp", "fsdp"),
    ("fsdp", "pipeline_parallel"),
    ("tensor_parallel", "ep_degree"),
    ("pipeline_parallel", "ep_degree"),
)
