"""Runs full-size training code on fake tensors, to find its peak memory and its Triton launches.

New floating-point tensors are fake. Integer ones (tokens, labels, masks, positions) stay real, so code that looks at
them takes the path that it would in a real run. The scratch memory inside our ops counts. The figure is
tensor memory: it leaves out the allocator's slack, the CUDA context, and workspace inside PyTorch's own kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainboost_devtools.tensor_memory import MemoryTracker
from trainboost_kit.kernels.devices import Hardware
from trainboost_kit.testing.cpu_as_gpu import cpu_as_gpu

SHARED_BYTES = {
    "sm75": 64 << 10,
    "sm80": 163 << 10,
    "sm86": 99 << 10,
    "sm89": 99 << 10,
    "sm90": 227 << 10,
    "sm100": 227 << 10,
    "gfx942": 64 << 10,
}
"""The GPUs that a dry run can stand in for, and the shared memory that one program may use on each."""


@dataclass(frozen=True)
class Pointer:
    """All that Triton specialises on in a tensor argument."""

    dtype: torch.dtype
    misalignment: int
    storage_bytes: int

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.storage_bytes


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class DryRun(MemoryTracker):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_factory = not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs)))
        if is_factory and func.namespace == "aten":
            sample = func(*args, **{**kwargs, "device": "meta"})
            if sample.is_floating_point():
                with self._fake_mode:
                    return super()._run(func, args, kwargs)
        return super()._run(func, args, kwargs)

    def adopt(self, model: nn.Module) -> None:
        """Give a model that was built on the meta device fake weights, which count as memory."""
        twins: dict[Tensor, Any] = {}  # tied weights stay tied
        for module in model.modules():
            for members in (module._parameters, module._buffers):
                for name, tensor in members.items():
                    if tensor is None:
                        continue
                    if tensor not in twins:
                        twin = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
                        is_parameter = isinstance(tensor, nn.Parameter)
                        twins[tensor] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
                    members[name] = twins[tensor]

    def record(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        def pointer(tensor: Tensor) -> Pointer:
            offset = int(tensor.storage_offset()) * tensor.element_size()
            return Pointer(tensor.dtype, offset % 16, tensor.untyped_storage().nbytes())

        args, kwargs = tree_map_only(Tensor, pointer, (args, kwargs))
        options = tuple((name, value) for name, value in kwargs.items() if name not in ("grid", "warmup"))
        self.launches.append(Launch(kernel, args, options))


@contextmanager
def dry_run(target: str = "sm90") -> Iterator[DryRun]:
    """Adopt a model and run it inside this context. The CPU stands in for that GPU, and launches are only recorded."""
    run = DryRun()
    with cpu_as_gpu(run.record, Hardware(target, SHARED_BYTES[target]), checks=False), run:
        yield run
