"""Every gradient of a small model with all the plugins on, against stock."""

import random
import tempfile
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn
from transformers import AttentionInterface

from trainboost import AccelerationFramework
from trainboost_devtools.gpu_check.blockwise import blockwise_attention
from trainboost_devtools.gpu_check.hosting import backends_used, is_settled, new_framework, slow_paths, strictly
from trainboost_devtools.gpu_check.plan import CheckSettings
from trainboost_devtools.gpu_check.results import Result, verdict
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step
from trainboost_kit.patching.parity import STOCK_ERROR_FACTOR, TOLERANCE, relative_errors
from trainboost_kit.testing.cases import relative_error
from trainboost_kit.testing.models import MIXTURES, enable_checkpointing, lora_config, padded_batch, tiny_model

_EXPERTS, _CHOICES = 8, 2
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128, "attention_bias": False, "mlp_bias": False},
    # Stock's SDPA ignores soft-caps and sinks.
    "gemma2": {"head_dim": 256, "query_pre_attn_scalar": 256, "attn_implementation": "eager"},
    "gpt_oss": {"head_dim": 64, "num_local_experts": _EXPERTS, "attn_implementation": "eager"},
    "qwen3_5_text": {"head_dim": 256},
    "qwen3_moe": {"head_dim": 64, "num_experts": _EXPERTS},
}
_MOST_FIRST_BATCHES = 6
_LOSS_SCALE = 256  # so that float16 gradients don't underflow


@dataclass(frozen=True)
class Variant:
    settings: CheckSettings
    family: str = "llama"
    dtype: str = "bfloat16"
    lora: bool = True
    nf4: bool = False
    checkpointing: bool = False
    compiled: bool = False
    graphs: bool = False
    dropout: float = 0
    long_rows: bool = False
    """Near the least activation budget, where layers are recomputed in tiles and their inputs go to the host."""
    slow_decay: bool = False
    """A recurrent state keeps about 90% of itself at each token, where random weights would keep about 0.001%.

    With those, the decay's gradient comes from one or two tokens. Its error in 16 bits is then a few roundings that
    don't average out, and may be twice stock's or half of it by luck.
    """

    @property
    def precision(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def stock(self, dtype: torch.dtype) -> Any:
        model = self._base().to(self.settings.device)
        for parameter in model.parameters():  # not `model.to`, which would round the rotary frequencies too
            parameter.data = parameter.data.to(dtype)
        if self.nf4:
            _round_to_nf4(model)
        return self._adapted(model)

    def truth(self) -> dict[str, Tensor]:
        """Stock's gradients in float32."""
        model = self.stock(torch.float32)
        if self.long_rows:
            AttentionInterface.register("blockwise", blockwise_attention)
            model.set_attn_implementation("blockwise")
        return self.gradients(model, torch.float32)

    def ours(self) -> tuple[Any, AccelerationFramework]:
        framework = new_framework(self.settings, is_mixture=self.family in MIXTURES, nf4=self.nf4, graphs=self.graphs)
        if self.nf4:
            with tempfile.TemporaryDirectory() as folder:
                self._base().save_pretrained(folder)
                base = framework.model_loader(folder, dtype=self.precision, device_map={"": self.settings.device})
            model = self._adapted(base)
        else:
            model = self.stock(self.precision)
        if self.checkpointing:
            enable_checkpointing(model)
        if self.long_rows:
            size, on_cpu = self.precision.itemsize, self.settings.device == "cpu"
            step = Step(1, self._long, size, size, effects=framework.memory_effects, is_on_cpu=on_cpu)
            least = Estimate(Footprint.of_model(causal_lm(model)), step).least
            framework.enable(Capability.ACTIVATION_BUDGET, activation_budget=f"{least * 9 // 8}B")
        return framework.augmentation(model)[0], framework

    def rows(self, seed: int = 0) -> list[dict[str, list[int]]]:
        """Of uneven length, each an unlabelled prompt and an answer, after a common prefix. Seeds keep the total."""
        draw, rows = random.Random(seed), []
        prefix, lengths = (9, [11, 2, 6]) if self.settings.small else (40, [261, 3, 130, 77, 190])
        lengths[:2] = lengths[0] - seed, lengths[1] + seed
        shared = draw.choices(range(2, 131), k=prefix)
        for length in [self._long - prefix] if self.long_rows else lengths:
            ids, prompt = shared + draw.choices(range(2, self._vocab), k=length), prefix + length // 2
            rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        return rows

    def batch(self, seed: int = 0) -> dict[str, Any]:
        return {name: value.to(self.settings.device) for name, value in padded_batch(self.rows(seed)).items()}

    def capture(self, model: Model, framework: AccelerationFramework) -> None:
        """Run other batches, with other weights, until one is replayed."""
        trained = [parameter.data for parameter in model.parameters() if parameter.requires_grad]
        torch._foreach_neg_(trained)
        for seed in range(1, _MOST_FIRST_BATCHES + 1):
            self.gradients(model, self.precision, self.batch(seed))
            if is_settled(framework):
                break
        torch._foreach_neg_(trained)
        model.zero_grad()

    def gradients(self, model: Model, dtype: torch.dtype, batch: dict[str, Any] | None = None) -> dict[str, Tensor]:
        with torch.autocast(self.settings.device, dtype=dtype, enabled=dtype != torch.float32):
            loss = model(**batch or self.batch(), use_cache=False).loss
        (_LOSS_SCALE * loss).backward()
        named = getattr(model, "_orig_mod", model).named_parameters()
        return {name: parameter.grad for name, parameter in named if parameter.grad is not None}

    def slow_paths(self, framework: AccelerationFramework) -> list[str]:
        # A mixture has no dense MLP, and one row shares nothing.
        return slow_paths(framework, ["gated_mlp"] * (self.family in MIXTURES) + ["shared_prefixes"] * self.long_rows)

    @property
    def _long(self) -> int:
        return 150 if self.settings.small else 16384

    @property
    def _vocab(self) -> int:
        return 131 if self.settings.small else 2056

    def _base(self) -> Any:
        hidden, inner, window = (64, 64, 6) if self.settings.small else (512, 1408, 70)
        shape = {"vocab_size": self._vocab, "hidden_size": hidden, "intermediate_size": inner} | _FAMILIES[self.family]
        shape |= {"sliding_window": window} if self.family in ("gemma2", "gpt_oss") else {}
        shape |= {"moe_intermediate_size": inner} if self.family == "qwen3_moe" else {}
        shape |= {"head_dim": 16, "num_attention_heads": 4} if self.settings.small else {"num_attention_heads": 8}
        if self.family == "qwen3_5_text" and not self.settings.small:
            shape |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        shape |= {"num_hidden_layers": 4, "intermediate_size": 4 * inner} if self.long_rows else {}
        model = tiny_model(self.family, dtype=self.precision, **shape)
        if self.family in MIXTURES:
            _fix_routes(model)
        if self.slow_decay:
            model.model.layers[0].linear_attn.dt_bias.data.sub_(5)
        return model

    def _adapted(self, model: Model) -> Any:
        if not self.lora:
            return model.train()
        targets: dict[str, Any] = {}
        if self.family in MIXTURES:
            targets = {"target_modules": r".*\.[qkvo]_proj", "target_parameters": ["gate_up_proj", "down_proj"]}
        model = get_peft_model(model, lora_config(r=16, lora_alpha=24, lora_dropout=self.dropout, **targets))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
                parameter.data.copy_(noise * (parameter.shape[-1] ** -0.5 if "lora_A" in name else 0.05))
        return model.train()


def check_gradients(settings: CheckSettings, **options: Any) -> Result:
    variant = Variant(settings, **options)
    dtype = variant.precision
    truth = variant.truth()
    with strictly() as problems:
        model, framework = variant.ours()
        if variant.compiled:
            model = torch.compile(model, backend="aot_eager" if settings.small else "inductor")
        if variant.graphs:
            variant.capture(model, framework)
        ours = variant.gradients(model, dtype)
    problems += variant.slow_paths(framework)

    errors = relative_errors(ours, truth)
    if dtype == torch.float32:
        allowed, text = dict.fromkeys(errors, TOLERANCE), f"the largest error is {max(errors.values()):.1e}"
    else:
        stock = variant.gradients(variant.stock(dtype), dtype)
        errors["the whole gradient"], usual = _whole_error(ours, truth), _whole_error(stock, truth)
        # A small tensor may be luckily exact in stock, so none is held to less than stock's usual error.
        theirs = relative_errors(stock, truth)
        allowed = {name: STOCK_ERROR_FACTOR * max(theirs.get(name, 0), usual) for name in errors}
        text = f"error {errors['the whole gradient']:.2e}, stock's {usual:.2e}"
    if wrong := [name for name, error in errors.items() if not error <= allowed[name] < 1]:
        name = max(wrong, key=errors.__getitem__)
        problems.append(f"{len(wrong)} gradients are off, {name} by {errors[name]:.2e} against {allowed[name]:.2e}")
    return verdict(f"{len(truth)} gradients, {text} ({backends_used(framework)})", problems)


def _whole_error(gradients: dict[str, Tensor], truth: dict[str, Tensor]) -> float:
    return relative_error(*(torch.cat([each[name].flatten() for name in truth]) for each in (gradients, truth)))


@torch.no_grad()
def _fix_routes(model: Model) -> None:
    """A token that rounding sends to another expert would swamp every other error.

    So each embedding names its experts in its first features, by a wide margin, and the routers read those.
    """
    table = model.get_input_embeddings().weight
    chosen = torch.rand(len(table), _EXPERTS).topk(_CHOICES).indices
    table[:, :_EXPERTS] = torch.full((len(table), _EXPERTS), -8.0).scatter(1, chosen, 8.0)
    for layer in model.model.layers:
        router = layer.mlp.router if hasattr(layer.mlp, "router") else layer.mlp.gate
        router.weight.mul_(0.05)[:, :_EXPERTS] = 0.2 * torch.eye(_EXPERTS)
        layer.post_attention_layernorm.weight[:_EXPERTS] = 1
        if getattr(router, "bias", None) is not None:
            router.bias.mul_(0.1)


@torch.no_grad()
def _round_to_nf4(model: Model) -> None:
    """With bitsandbytes' own code, so that the truth owes nothing to ours."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = [module.weight for module in model.model.modules() if isinstance(module, nn.Linear)]
    weights += [weight for stack in model.parameters() if stack.ndim == 3 for weight in stack]
    for weight in weights:
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.float(), compress_statistics=True, quant_type="nf4")))
