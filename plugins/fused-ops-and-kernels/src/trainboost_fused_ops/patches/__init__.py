"""Which modules match, and their new forwards."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel, TrainingArguments

from trainboost import PatchRecord
from trainboost_fused_ops.ops import convolution, gated, gated_norm, lora_mlp, rms_norm, scan, scores
from trainboost_fused_ops.ops.divergence import DIVERGENCE
from trainboost_fused_ops.ops.lora_products import LORA_A_FORWARD, LORA_B_FORWARD, LORA_INPUT_GRAD, LORA_WEIGHT_GRAD
from trainboost_fused_ops.ops.rope import ROTATE
from trainboost_fused_ops.patches.distillation import patch_divergence
from trainboost_fused_ops.patches.elementwise import DropoutPatch, GeluPatch
from trainboost_fused_ops.patches.head import HeadPatch, job_fallback_reason, patch_head
from trainboost_fused_ops.patches.layer_plan import VARIANT
from trainboost_fused_ops.patches.libraries import WINNERS
from trainboost_fused_ops.patches.linear import FrozenLinearPatch, GenerationHeadPatch, LinearPatch
from trainboost_fused_ops.patches.lora import LoraPatch
from trainboost_fused_ops.patches.mlp import MlpPatch
from trainboost_fused_ops.patches.norm import GatedNormPatch, NormPatch
from trainboost_fused_ops.patches.recurrent import RecurrentPatch
from trainboost_fused_ops.patches.rope import RopePatch
from trainboost_kit.contracts.head import Model, causal_lm, fused_head
from trainboost_kit.contracts.trainers import trl_method
from trainboost_kit.kernels.backends import Kernel, last_backends
from trainboost_kit.patching.emulation import ScopeHooks
from trainboost_kit.patching.patches import Patch, apply_patch

if TYPE_CHECKING:
    from transformers import Trainer

_LAYER_PATCHES: dict[str, type[Patch]] = {
    "rms_norm": NormPatch,
    "rope": RopePatch,
    "gated_mlp": MlpPatch,
    "recurrent": RecurrentPatch,
    "gated_norm": GatedNormPatch,
    "lora": LoraPatch,
    "lean_linear": LinearPatch,
}
_KERNELS: dict[str, list[Kernel[..., Any]]] = {
    "rms_norm": [rms_norm.FORWARD, rms_norm.BACKWARD],
    "rope": [ROTATE],
    "gated_mlp": [gated.FORWARD, gated.BACKWARD, lora_mlp.FORWARD, lora_mlp.BACKWARD],
    "lora": [LORA_A_FORWARD, LORA_B_FORWARD, LORA_INPUT_GRAD, LORA_WEIGHT_GRAD],
    "recurrent": [scan.FORWARD, scan.BACKWARD, convolution.FORWARD, convolution.BACKWARD],
    "gelu": [gated.FORWARD, gated.BACKWARD],
    "gated_norm": [gated_norm.FORWARD, gated_norm.BACKWARD],
    "lm_head": [scores.SCORE, scores.SCORE_GRADIENT],
    "cross_entropy": [scores.SCORE, scores.SCORE_GRADIENT],
    "divergence": [DIVERGENCE],
}
# These run only where another patch doesn't, so they are reported only if they ran.
_REPORTED_IF_USED = ("cross_entropy", "frozen_linear", "generation_head", "cpu_products", "dropout", "gelu")
_REPORTED_IF_MATCHED = ("recurrent", "gated_norm")  # only hybrids have these layers
PATCH_NAMES = frozenset({*_LAYER_PATCHES, "lm_head"})


class Patcher:
    """Applies the named patches, and keeps their records. Applying again reaches modules that were added since."""

    def __init__(self, names: Collection[str] = PATCH_NAMES) -> None:
        self._names, self._start = names, time.perf_counter()
        self._records: dict[str, PatchRecord] = {}

    def apply(self, model: Model, adapters_to_come: bool = False) -> None:
        has_adapters = adapters_to_come or any(map(LoraPatch.matches, model.modules()))
        model = causal_lm(model)
        has_lm_head = hasattr(model, "get_output_embeddings") and not model.config.is_encoder_decoder
        head = model.get_output_embeddings() if has_lm_head else None
        for name, patch in _LAYER_PATCHES.items():
            if name in self._names and name != ("lean_linear" if has_adapters else "lora"):
                apply_patch(model, patch, self._record(name), skip=head if name == "lean_linear" else None)
        if "lora" in self._names and not adapters_to_come:
            apply_patch(model, FrozenLinearPatch, self._record("frozen_linear"), skip=head)
        if "lm_head" in self._names and head is not None:
            patch_head(model, self._record("lm_head"), self._record("cross_entropy"))
            if GenerationHeadPatch.matches(head):
                apply_patch(head, GenerationHeadPatch, self._record("generation_head"))
        for name in self._records.keys() & _REPORTED_IF_MATCHED:
            if not (self._records[name].patched or self._records[name].left):
                del self._records[name]
        if has_adapters and "lean_linear" in self._records and not self._records["lean_linear"].active:
            del self._records["lean_linear"]

    def apply_for_cpu(self, model: Model) -> None:
        if "gated_mlp" in self._names:
            apply_patch(causal_lm(model), DropoutPatch, self._record("dropout"))
            apply_patch(causal_lm(model), GeluPatch, self._record("gelu"))
        # These take the products that no patch does. A backbone, an encoder or a tower may be called on its own.
        record = self._record("cpu_products")
        parts = {name: each for name, each in causal_lm(model).named_modules() if isinstance(each, PreTrainedModel)}
        record.patched = list(parts)
        for part in parts.values():
            ScopeHooks.add(part, record)

    def note_job_fallbacks(self, model: Model, args: TrainingArguments) -> None:
        """Note now what the job's settings will keep stock, so that a host can say so before the first step."""
        model, head, lora = causal_lm(model), self._records.get("lm_head"), self._records.get("lora")
        if head and head.patched and (reason := job_fallback_reason(model, args)):
            head.left["lm_head"] = reason
        if lora:
            for name in lora.patched:
                if getattr(model.get_submodule(name), "lora_variant", None):
                    lora.left[name] = VARIANT

    def prepare(self, trainer: "Trainer") -> None:
        """Apply what depends on the training method."""
        method, head = trl_method(trainer.args), fused_head(causal_lm(trainer.model))
        if isinstance(head, HeadPatch):
            head.is_mean_loss = method in (None, "sft")
        if method == "distillation" and "lm_head" in self._names:
            patch_divergence(trainer, self._record("divergence"))

    def records(self) -> list[PatchRecord]:
        for name, record in self._records.items():
            libraries = sorted(filter(None, {*WINNERS.values()})) if name == "recurrent" else []
            ours = last_backends(_KERNELS.get(name, []), since=self._start)
            record.backend = ", ".join(filter(None, [ours, *libraries]))
        return [record for record in self._records.values() if record.active or record.name not in _REPORTED_IF_USED]

    def _record(self, name: str) -> PatchRecord:
        return self._records.setdefault(name, PatchRecord(name))
