"""Builds each arm's model, at its best."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AutoModelForCausalLM

from trainboost import AccelerationFramework
from trainboost_devtools.gpu_check.hosting import new_framework
from trainboost_devtools.gpu_check.workloads import Workload, collate
from trainboost_kit.contracts.head import Model

_LORA: dict[str, Any] = {"r": 16, "lora_alpha": 16, "lora_dropout": 0}
_VARLEN = "torch_varlen"


@dataclass
class Arm:
    name: str
    workload: Workload
    model: Any
    framework: AccelerationFramework | None

    @property
    def forms(self) -> tuple[str, ...]:
        """The forms of batch to try. Ours takes what a trainer gives by default."""
        return ("padded",) if self.framework else ("flattened", "padded")

    def select(self, form: str) -> list[dict[str, Any]]:
        """Set the model up for this form, and give the batches."""
        device = self.workload.settings.device
        if self.name != "Unsloth" and self.framework is None:
            attention = _flat_attention(device) if form == "flattened" else "sdpa"
            self.model.get_base_model().set_attn_implementation(attention)
        batches = [self.collate(examples, form) for examples in self.workload.microbatches()]
        return tree_map_only(Tensor, lambda each: each.to(device), batches)

    def collate(self, examples: list[dict[str, list[int]]], form: str) -> dict[str, Any]:
        batch = collate(examples, form)
        if self.name == "Unsloth" and form == "flattened":  # it has its own attention, and its own name for this
            batch["packed_seq_lengths"] = batch["cu_seq_lens_q"].diff()
        return batch


def build(name: str, workload: Workload) -> Arm:
    settings, framework = workload.settings, None
    if name == "Unsloth":
        model = _unsloth(workload)
    else:
        if name.startswith("ours"):
            framework = new_framework(
                settings, is_mixture=workload.is_mixture, nf4=workload.nf4, graphs=name == "ours graphs"
            )
        if workload.nf4:
            load = framework.model_loader if framework else AutoModelForCausalLM.from_pretrained
            model = load(workload.checkpoint(), dtype=torch.bfloat16, device_map={"": settings.device})
        else:
            model = workload.dense_model()
        if name == "Liger":  # as the trainer's `use_liger_kernel` does
            import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **_LORA, **workload.lora_targets()))
    workload.fill_adapters(model)
    model.train()
    if framework:
        model = framework.augmentation(model)[0]
    if name.endswith("compiled"):
        _compile(
            model.get_base_model(), is_stock=framework is None, backend="aot_eager" if settings.small else "inductor"
        )
    return Arm(name, workload, model, framework)


def _compile(model: Model, *, is_stock: bool, backend: str) -> None:
    """Layer by layer, and for any length: one compilation then serves every layer and batch."""
    torch._dynamo.config.specialize_float = True
    model.enable_input_require_grads()  # or the first layer would need a compilation of its own
    for layer in model.model.layers:
        layer.compile(dynamic=True, backend=backend)
        if is_stock and hasattr(layer.mlp, "experts"):  # PEFT gives them a new class on each call
            layer.mlp.experts.forward = torch.compiler.disable(layer.mlp.experts.forward)
    if is_stock:
        model.loss_function = torch.compile(model.loss_function, dynamic=True, backend=backend)


def _unsloth(workload: Workload) -> Any:
    loader, settings = import_module("unsloth").FastLanguageModel, workload.settings
    common = {"max_seq_length": max(2048, 2 * settings.rows * settings.length), "use_gradient_checkpointing": False}
    model, _ = loader.from_pretrained(workload.checkpoint(), dtype=torch.bfloat16, load_in_4bit=workload.nf4, **common)
    model = loader.get_peft_model(model, **_LORA, **workload.lora_targets(), **common)
    loader.for_training(model, use_gradient_checkpointing=False)
    return model


def _flat_attention(device: str) -> str:
    """Under SDPA a flattened batch gets a dense mask, so those who flatten install flash-attn."""
    if device == "cpu" or torch.cuda.get_device_capability()[0] < 8:
        return "sdpa"
    return "flash_attention_2" if find_spec("flash_attn") else _VARLEN


def _register_varlen() -> None:
    """Where flash-attn is not installed, the peers get torch's copy of its kernel."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any) -> Any:
        rows: Any = [each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)]
        bounds = [kwargs[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        out: Any = varlen_attn(*rows, *bounds, scale=module.scaling, window_size=(-1, 0), **options)
        return out.unsqueeze(0), None

    AttentionInterface.register(_VARLEN, attention)


_register_varlen()
