"""Runs full-size training code on fake tensors, to find its peak memory and its Triton launches.

New floating-point tensors are fake. Integer ones (tokens, labels, masks, positions) stay real, so code that looks at
them takes the path that it would in earnest. Our ops are opened up, so their scratch memory counts. The figure is
tensor memory: it leaves out the allocator's slack, the CUDA context, and workspace inside PyTorch's own kernels.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from trainboost_devtools.tensor_memory import MemoryTracker
from trainboost_kit.kernels import backends, gpus

SHARED_BYTES = {
    "sm75": 64 << 10,
    "sm80": 163 << 10,
    "sm86": 99 << 10,
    "sm89": 99 << 10,
    "sm90": 227 << 10,
    "sm100": 227 << 10,
    "gfx942": 64 << 10,
}
"""The GPUs that a dry run can play, and the shared memory that one program may use on each."""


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
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return True if args[0].dtype == torch.bool else 1  # a question about values that don't exist
        is_factory = not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs)))
        if is_factory and func.namespace == "aten":
            sample = func(*args, **{**kwargs, "device": "meta"})
            if sample.is_floating_point():
                with self._fake_mode:
                    return func(*args, **kwargs)
        return func(*args, **kwargs)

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
    """Adopt a model and run it inside this context. The CPU plays that GPU, whose Triton launches are only noted."""
    run = DryRun()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends, "runs_triton", lambda device: True))
        stack.enter_context(mock.patch.object(backends, "has_triton_tensor_cores", lambda device: target != "sm75"))
        stack.enter_context(mock.patch.object(gpus, "describe", lambda device: gpus.Gpu(target, SHARED_BYTES[target])))
        stack.enter_context(mock.patch.object(backends, "check_first_use", lambda *args: None))
        stack.enter_context(mock.patch.object(JITFunction, "run", lambda *args, **kwargs: run.record(*args, **kwargs)))
        stack.enter_context(backends.forgetting_choices())
        stack.enter_context(run)
        yield run
