"""What every quantised linear layer has in common."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainboost import PatchRecord
from trainboost_kit.compat.transformers import unmark_quantized
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.contracts.experts import is_packed
from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_peft.ops.linear import packed_linear
from trainboost_peft.ops.packed import FEW_ROWS, PackedWeight
from trainboost_peft.patches.dense_view import DenseView

_INTEGERS = {2: torch.int16, 4: torch.int32}


def _is_readable(tensor: Tensor | None) -> bool:
    return is_plain_tensor(tensor) or isinstance(tensor, DeferredTensor)


class QuantizedModule(nn.Module):
    """Its parameters are integers, so `.to(dtype)` changes its `compute_dtype` instead."""

    compute_dtype: torch.dtype
    _is_hf_initialized = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=next(self.parameters()).device)).dtype
        return super()._apply(fn, recurse)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """Takes the place of `source`, a linear layer, and keeps its bias. It is an `nn.Linear` so that PEFT adapts it.

    The packed tensors are frozen parameters, because FSDP shards parameters and not buffers. Those that hold floats are
    registered as integers with the same bits, which neither `.to(dtype)` nor mixed precision will cast. The state dict
    has them as the checkpoint format does.
    """

    qweight: Tensor
    stored_names: Mapping[str, str] = {}
    """State-dict keys that differ from their parameters' names."""

    def __init__(self, source: Any, dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = linear_shape(source)
        self.compute_dtype = dtype
        self.was_conv1d = issubclass(getattr(source, "source_cls", type(source)), Conv1D)
        self.record = PatchRecord("")
        self._float_dtypes: dict[str, torch.dtype] = {}
        # Not `quant_state`: its length differs by layer, so torch.compile would compile each layer that reads it.
        self._sizes = {name: tensor.numel() for name, tensor in tensors.items() if name != "quant_state"}
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.register_parameter("bias", source.bias)
        self.train(source.training)

    def packed(self, whole: bool = False) -> PackedWeight:
        """Unless `whole`, it leaves out a tensor that decoding doesn't need, such as a `g_idx` that is in order."""
        raise NotImplementedError

    def after_loading(self) -> None:
        """Check the packed tensors, and update what is derived from them."""

    def forward(self, x: Tensor) -> Tensor:
        self.record.count()
        return packed_linear(x, self.packed(), self.bias)

    def weight_format(self, rows: int) -> PackedWeight | None:
        """For plugins that fuse this layer with its neighbours. Few rows, as in generating, have a faster kernel."""
        if rows <= FEW_ROWS or not all(_is_readable(self._parameters[name]) for name in self._sizes):
            return None
        self.record.count()
        return self.packed()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, dtype, device = (self.out_features, self.in_features), self.compute_dtype, self.qweight.device
        return DenseView(lambda: self.packed().dequantize(dtype).contiguous(), shape, dtype, device, self.packed)

    def to_dense(self, dtype: torch.dtype) -> nn.Module:
        """The layer that the stock model has here, frozen, with these weights."""
        with torch.device("meta"):
            sizes = self.in_features, self.out_features
            dense = Conv1D(*sizes[::-1]) if self.was_conv1d else nn.Linear(*sizes)
        weight = self.packed().dequantize(dtype)
        dense.weight = nn.Parameter((weight.t() if self.was_conv1d else weight).contiguous(), requires_grad=False)
        dense.bias = None if self.bias is None else nn.Parameter(self.bias.to(dtype), self.bias.requires_grad)
        return dense.train(self.training)

    def stored(self, name: str) -> Tensor:
        """A packed tensor in its true dtype."""
        tensor: Any = self._parameters[name]
        return tensor.view(self._float_dtypes[name]) if name in self._float_dtypes else tensor

    def checked(self, name: str) -> Tensor:
        """`stored`, with its size checked, since a kernel would read past the end of a smaller tensor."""
        tensor: Any = self._parameters[name]
        if tensor.numel() != self._sizes[name]:
            raise ValueError(f"The layer's {name} has {tensor.numel():,} values, and must have {self._sizes[name]:,}.")
        return tensor.view(self._float_dtypes[name]) if name in self._float_dtypes else tensor

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "bias" and param is not None and param.is_floating_point():
            self._float_dtypes[name] = param.dtype
            param = nn.Parameter(as_integers(param.detach()), requires_grad=False)
        super().register_parameter(name, param)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name in self._parameters:
            if getattr(self, name) is not None:
                tensor = self.stored(name)
                destination[prefix + self.stored_names.get(name, name)] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in self._parameters:
            tensor = state_dict.pop(prefix + self.stored_names.get(name, name), None)
            if tensor is not None and name in self._float_dtypes:
                tensor = tensor.to(self._float_dtypes[name]).view(getattr(self, name).dtype)
            if tensor is not None:
                state_dict[prefix + name] = tensor
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.after_loading()


def as_integers(tensor: Tensor) -> Tensor:
    """The tensor's bits, viewed as integers."""
    return tensor.view(_INTEGERS[tensor.element_size()]) if tensor.is_floating_point() else tensor


def is_linear(module: nn.Module | None) -> bool:
    """Whether it is a dense layer that a quantised one can stand in for. A subclass may compute something else."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def linear_shape(layer: Any) -> tuple[int, int]:
    """Outputs and inputs. GPT-2's Conv1D is a linear layer that stores its weight transposed."""
    return tuple(layer.weight.shape[::-1]) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    """Linear layers, and whole sets of experts."""
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear) or is_packed(m)}


def dequantize_layer(model: PreTrainedModel, name: str, dtype: torch.dtype) -> None:
    dense = model.get_submodule(name).to_dense(dtype)
    model.set_submodule(name, dense)
    if name.endswith(".base_layer"):  # its adapter must know how it is laid out
        for part in model.get_submodule(name.rpartition(".")[0]).modules():
            if hasattr(part, "fan_in_fan_out"):
                part.fan_in_fan_out = isinstance(dense, Conv1D)


def keep_head_dense(model: PreTrainedModel) -> None:
    """Chunked losses read the head's weight once for each chunk, and would decode it each time."""
    for name, layer in quantized_layers(model).items():
        if layer is model.get_output_embeddings():
            dequantize_layer(model, name, layer.compute_dtype)


def dequantize_model(model: PreTrainedModel, dtype: torch.dtype | str) -> PreTrainedModel:
    """What `model.dequantize()` runs. `dtype` comes from the config, where a save leaves it as text."""
    wanted = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    unpack_ends(model, wanted)
    for name in quantized_layers(model):
        dequantize_layer(model, name, wanted)
    vars(model).pop("is_loaded_in_4bit", None)
    for module in model.modules():
        if hasattr(module, "config"):
            unmark_quantized(module.config)
    return model
