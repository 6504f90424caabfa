"""Data parallelism with sharded weights: torch's FSDP, layer by layer, with three independent dtypes."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import PreTrainedModel, Trainer

from trainboost import ConfigurationError, PatchRecord
from trainboost.errors import suggest
from trainboost_distributed.layout import FsdpOptions, as_dtype
from trainboost_distributed.ranks import Groups
from trainboost_distributed.shard_specs import ShardSpecs
from trainboost_kit.compat.peft import stock_name
from trainboost_kit.compat.transformers import mark_sharded
from trainboost_kit.compat.trl import REDIRECTION
from trainboost_kit.contracts.experts import WEIGHTS, is_packed
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.models.structure import repeated_layers

_ORIGINAL_BUFFERS = "_trainboost_original_buffers"


def full_precision_modules(model: PreTrainedModel, options: FsdpOptions) -> list[nn.Module]:
    """The modules that are never cast, inner ones first."""
    modules = {stock_name(name): module for name, module in reversed([*model.named_modules()])}
    found = []
    for ending in options.full_precision_modules:
        matches = [module for name, module in modules.items() if f".{name}".endswith(f".{ending}")]
        if not matches:
            nearest = suggest(ending, {name.rpartition(".")[2] for name in modules})
            raise ConfigurationError(f"'full_precision_modules' names '{ending}', which the model lacks. {nearest}")
        ends = {model.get_input_embeddings(), model.get_output_embeddings()}
        if any(not ends.isdisjoint(module.modules()) for module in matches):
            raise ConfigurationError(
                f"'{ending}' can't be among 'full_precision_modules': trainers read the weights of the head and the "
                "embeddings without calling them. Remove it."
            )
        found += matches
    return [module for module in reversed([*model.modules()]) if module in found]


class Sharder:
    def __init__(
        self,
        model: PreTrainedModel,
        specs: ShardSpecs,
        groups: Groups,
        options: FsdpOptions,
        experts: Collection[nn.Module],
    ) -> None:
        self._model, self._specs, self._options = model, specs, options
        self._data = DeviceMesh.from_group(groups.data, specs.device.type)
        replicas = DeviceMesh.from_group(groups.expert_replicas, specs.device.type)
        self._meshes = {module: replicas for each in experts for module in each.modules()}
        self._exempt = full_precision_modules(model, options)
        self._units = {*self._exempt, *experts, *repeated_layers(model)}

    def shard_layer(self, layer: nn.Module) -> None:
        for module in reversed([*layer.modules()]):
            if module in self._units:
                self._units.remove(module)
                self._shard(module, self._options.reshard_after_forward)

    def finish(self, record: PatchRecord) -> None:
        """The embeddings and the head go with the model itself, so that they are whole throughout its forward."""
        self._cast_buffers()
        self.shard_layer(self._model)
        self._shard(self._model, reshard_after_forward=False)
        mark_sharded(self._model)
        record.patched = [name for name, module in self._model.named_modules() if hasattr(module, "reshard")]

        def after_forward(*unused: Any) -> None:
            record.calls += 1
            if not torch.is_grad_enabled():  # or an optimizer that is made next would get the gathered copies
                self._specs.reshard()

        self._model.register_forward_hook(after_forward)

    def _shard(self, module: nn.Module, reshard_after_forward: bool) -> None:
        options, floats = self._options, [p for p in module.parameters() if p.is_floating_point()]
        compute = as_dtype(options.param_dtype)
        trained = next((p.dtype for p in floats if p.requires_grad), None)
        reduce = as_dtype(options.reduce_dtype) or trained  # torch's own default is `param_dtype`
        policy = MixedPrecisionPolicy(compute, reduce)
        if compute and self._is_exempt(module):
            own = floats[0].dtype if floats else torch.float32
            is_outermost = not any(module in each.modules() for each in self._exempt if each is not module)
            policy = MixedPrecisionPolicy(own, reduce, output_dtype=compute if is_outermost else None)
        offload = CPUOffloadPolicy(self._data.device_type == "cuda") if options.cpu_offload else OffloadPolicy()
        mesh = self._meshes.get(module, self._data)
        # Packed experts have placeholder parameters under the dense weights' names, which must not be sharded.
        names = (pair for each in module.modules() if is_packed(each) for pair in each._parameters.items())
        ignored: Any = {each for name, each in names if name in WEIGHTS}
        settings: Any = {"reshard_after_forward": reshard_after_forward, "mp_policy": policy, "offload_policy": offload}
        fully_shard(module, mesh=mesh, ignored_params=ignored, **settings)

    def _is_exempt(self, module: nn.Module) -> bool:
        return any(module in each.modules() for each in self._exempt)

    def _cast_buffers(self) -> None:
        dtype = as_dtype(self._options.buffer_dtype)
        for module in self._model.modules() if dtype else ():
            for name, buffer in list(module.named_buffers(recurse=False)):
                is_rotary = "inv_freq" in name or "rotary" in type(module).__name__.lower()
                if buffer.is_floating_point() and not is_rotary and not self._is_exempt(module):
                    vars(module).setdefault(_ORIGINAL_BUFFERS, {})[name] = buffer.cpu()
                    module._buffers[name] = buffer.to(dtype)


def redirect_to_root(trainer: Trainer) -> None:
    """Distillation computes its loss inside a call of the outermost model. Our hooks are on the one inside PEFT's."""
    stock, root = getattr(trainer, REDIRECTION, None), causal_lm(trainer.model)

    def redirect(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        return stock(*((root, root) if module is trainer.model else (wrapper, module)), *args, **kwargs)

    if stock:
        setattr(trainer, REDIRECTION, redirect)


def read_buffers(model: nn.Module) -> dict[str, Tensor]:
    """On the CPU, in their original precision. Values that training has not changed have lost nothing."""
    found = {}
    for key, module, name in _persistent_buffers(model):
        value = getattr(module, name).cpu()
        if (original := vars(module).get(_ORIGINAL_BUFFERS, {}).get(name)) is not None:
            value = torch.where(original.to(value.dtype) == value, original, value.to(original.dtype))
        found[key] = value
    return found


def write_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for key, module, name in _persistent_buffers(model):
        getattr(module, name).copy_(values[key])
        if name in (originals := vars(module).get(_ORIGINAL_BUFFERS, {})):
            originals[name] = values[key]


def _persistent_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), module, name
