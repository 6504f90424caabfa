"""Fused ops for fine-tuning. Each is differentiable, and picks its back end from its tensors."""

from trainboost_fused_ops.ops.cross_entropy import cross_entropy
from trainboost_fused_ops.ops.gated import geglu, swiglu
from trainboost_fused_ops.ops.head import linear_log_probs
from trainboost_fused_ops.ops.lora import add_lora, lora_linear
from trainboost_fused_ops.ops.rms_norm import rms_norm
from trainboost_fused_ops.ops.rope import rope

__all__ = ["add_lora", "cross_entropy", "geglu", "linear_log_probs", "lora_linear", "rms_norm", "rope", "swiglu"]
