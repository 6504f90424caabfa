"""What the report says of a quantised model."""

from collections.abc import Sequence

from trainboost import PatchRecord
from trainboost_kit.contracts.expert_lora import accept_factors
from trainboost_kit.contracts.experts import find_experts
from trainboost_kit.contracts.head import Model
from trainboost_kit.kernels.backends import last_backends
from trainboost_peft.ops.packed import DEQUANTIZE, INT16_PRODUCT, MULTIPLY
from trainboost_peft.ops.stack import DEQUANTIZE_STACK
from trainboost_peft.patches.layer import QuantizedLinear, is_linear, quantized_layers


def start_records(model: Model) -> list[PatchRecord]:
    """Make the records for the linear layers, the experts, and the experts' adapters."""
    linear, experts, adapters = (PatchRecord(name) for name in ("quantized_linear", "quantized_experts", "expert_lora"))
    for name, layer in quantized_layers(model).items():
        layer.record = linear if isinstance(layer, QuantizedLinear) else experts
        layer.record.patched.append(name)
        if layer.record is experts:
            accept_factors(model, name, adapters)
    for name, module in model.named_modules():
        if is_linear(module) and module is not model.get_output_embeddings():
            linear.left[name] = "the checkpoint or its settings keep it dense"
    for name in find_experts(model):
        if name not in experts.patched:
            experts.left[name] = "the checkpoint, its settings or the experts' form keep them dense"
    return [linear, experts, adapters]


def records_in_use(records: Sequence[PatchRecord], since: float) -> list[PatchRecord]:
    """With the back ends that have run `since` that `time.perf_counter()`."""
    backend = last_backends([DEQUANTIZE, DEQUANTIZE_STACK, INT16_PRODUCT, MULTIPLY], since)
    for record in records:
        record.backend = backend
    return [record for record in records if record.patched or record.left]
