"""Which part of each parameter this rank holds.

Tensor, pipeline and expert parallelism leave a rank plain tensors, so kernels and optimizers need no change. FSDP may
shard those once more. Clipping, saving and resuming know a layout only through the boxes here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from trainboost_distributed.ranks import Group, gather_objects
from trainboost_kit.contracts.head import Model

_SPECS = "_trainboost_shard_specs"


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))

    def narrow(self, dim: int, span: range) -> "Box":
        offsets, sizes = map(list, self)
        offsets[dim], sizes[dim] = offsets[dim] + span.start, len(span)
        return Box(tuple(offsets), tuple(sizes))


@dataclass(eq=False)
class ShardSpec:
    """How one parameter is sharded. A tied parameter has one spec for all its names."""

    stock_shape: tuple[int, ...]
    shape: tuple[int, ...]
    """`stock_shape`, or a view of it in which every rank's part is a box."""
    dtype: torch.dtype
    is_trained: bool
    compute_box: Box | None
    """The part that this rank computes with, if it has one."""
    locations: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    reductions: list[tuple[Group, int]] = field(default_factory=list)
    """Groups over which its gradient is still to be summed after backward, each with the divisor."""
    owners: dict[Box, int] = field(default_factory=dict)
    """Its distinct boxes over all ranks, each with the first rank that stores it."""

    @property
    def name(self) -> str:
        return next(iter(self.locations))

    @property
    def parameter(self) -> Any:
        module, attribute = self.locations[self.name]
        return module._parameters[attribute]

    @property
    def box(self) -> Box | None:
        """The part that this rank stores."""
        box, parameter = self.compute_box, self.parameter
        if box is not None and isinstance(parameter, DTensor):
            rows, mesh = box.sizes[0], parameter.device_mesh
            start = min(rows, -(-rows // mesh.size()) * mesh.get_local_rank())
            box = box.narrow(0, range(start, start + len(local(parameter))))
        return None if box is None or 0 in box.sizes else box

    def narrow(self, dim: int, span: range) -> None:
        self.compute_box = self.compute_box and self.compute_box.narrow(dim, span)

    def install(self, device: torch.device) -> None:
        """Replace the parameter with the part that this rank computes with. All ranks call this together."""
        old = self.parameter
        if not isinstance(old, DTensor) and self.compute_box and self.compute_box.sizes == self.shape:
            return
        whole = (old.full_tensor() if isinstance(old, DTensor) else old).detach()
        if self.compute_box is None:
            new = nn.Parameter(whole.new_empty(0, device=device), requires_grad=False)
        else:
            part = whole.reshape(self.shape)[self.compute_box.slices].to(device, copy=True).contiguous()
            new = nn.Parameter(part if self.shape == self.stock_shape else part.flatten(1), self.is_trained)
        self.replace(new)

    def replace(self, parameter: nn.Parameter) -> None:
        for module, attribute in self.locations.values():
            module._parameters[attribute] = parameter


class ShardSpecs:
    """Every parameter's `ShardSpec`. Make it before the model is sharded."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self._by_place: dict[tuple[nn.Module, str], ShardSpec] = {}
        views = _expert_views(model)
        found: dict[int, ShardSpec] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            module, stock = model.get_submodule(path), tuple(parameter.shape)
            shape = views.get(id(parameter), stock)
            new = ShardSpec(stock, shape, parameter.dtype, parameter.requires_grad, Box((0,) * len(shape), shape))
            spec = self._by_place[module, attribute] = found.setdefault(id(parameter), new)
            spec.locations[name] = module, attribute
        self._all = list(found.values())
        vars(model)[_SPECS] = self

    def __iter__(self) -> Iterator[ShardSpec]:
        return iter(self._all)

    def at(self, module: nn.Module, attribute: str) -> ShardSpec:
        return self._by_place[module, attribute]

    def within(self, *modules: nn.Module) -> list[ShardSpec]:
        inside = (each for module in modules for each in module.modules())
        locations = (
            (module, name) for module in inside for name, value in module._parameters.items() if value is not None
        )
        return list(dict.fromkeys(self._by_place[place] for place in locations))

    def reshard(self) -> None:
        """Some of FSDP's modules stay whole after a forward, in the reduced dtype."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def find_owners(self) -> None:
        """Find which rank stores each box. All ranks call this together, once the model is sharded."""
        for rank, boxes in enumerate(gather_objects([spec.box for spec in self])):
            for spec, box in zip(self, boxes, strict=True):
                if box is not None:
                    spec.owners.setdefault(box, rank)

    def gather(self, spec: ShardSpec) -> Tensor:
        """The whole parameter, on the CPU. All ranks call this together."""
        whole = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        for box, rank in spec.owners.items():
            part = torch.empty(box.sizes, dtype=spec.dtype, device=self.device)
            if rank == dist.get_rank():
                part.copy_(local(spec.parameter).view(box.sizes))
            dist.broadcast(part.view(-1).view(torch.uint8), rank)  # back ends lack some integer dtypes
            whole[box.slices] = part.cpu()
        return whole.view(spec.stock_shape)


def shard_specs_of(model: nn.Module) -> ShardSpecs | None:
    return vars(model).get(_SPECS)


def local(tensor: Tensor) -> Tensor:
    """This rank's memory, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def whole_parameters(model: nn.Module) -> Iterator[None]:
    """Inside, `trainer.model` has whole parameters on the CPU, in the precision that the optimizer keeps.

    They are copies to inspect: don't run the model on them. All ranks must enter together.
    """
    specs = shard_specs_of(model)
    if specs is None:
        raise ValueError("whole_parameters takes trainer.model, after framework.prepare(trainer).")
    specs.reshard()
    kept = {spec: spec.parameter for spec in specs}
    wholes = {spec: nn.Parameter(specs.gather(spec), spec.is_trained) for spec in specs}
    try:
        for spec, whole in wholes.items():
            spec.replace(whole)
        yield
    finally:
        for spec, parameter in kept.items():
            spec.replace(parameter)


def _expert_views(model: Model) -> dict[int, tuple[int, ...]]:
    """PEFT keeps the experts' B factors as `[outputs, rank x experts]`."""
    return {
        id(factor.weight): (len(factor.weight), factor.in_features // layer.num_experts, layer.num_experts)
        for layer in model.modules()
        if hasattr(layer, "parameter_name") and getattr(layer, "num_experts", 1) > 1
        for factor in layer.lora_B.values()
    }
