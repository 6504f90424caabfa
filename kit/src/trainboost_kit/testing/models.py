"""Tiny random models and data. Weights are large and biases nonzero, because default ones hide faults."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from trainboost.report import PatchRecord
from trainboost_kit.contracts.head import Model

VOCAB = 131
PAD, END = 0, 1

Patching = Callable[[Any], Callable[[], list[PatchRecord]]]
"""Applies all of a plugin's patches to a model, and gives a way to read their records."""

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "bos_token_id": END,
    "eos_token_id": END,
}
_ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 12}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 12},
    "gemma2": {
        **_ALTERNATING,
        "final_logit_softcapping": 4.0,
        "attn_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 9,
    },
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 9},
    "granite": {
        "logits_scaling": 1.7,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
    },
    "phi3": {"partial_rotary_factor": 0.6},
}
MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "granitemoe": {**_EXPERTS, "num_local_experts": 5, "num_experts_per_tok": 3, "residual_multiplier": 0.6},
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
    "qwen3_moe": {**_EXPERTS, "num_experts": 6, "moe_intermediate_size": 20, "norm_topk_prob": True, "head_dim": 12},
    "olmoe": {**_EXPERTS, "num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 20,
        "kv_lora_rank": 12,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
    },
    "gpt_oss": {**_ALTERNATING, **_EXPERTS, "num_local_experts": 4, "swiglu_limit": 1.5},
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA: dict[str, Any] = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 10,
}
_DELTA["rms_norm_eps"] = 0.01  # a head's output may be near zero, and a tiny epsilon would magnify its rounding
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 20, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {**_HYBRID, **_DELTA, "head_dim": 16},
    "qwen3_next": {
        **_HYBRID,
        **_DELTA,
        **_ROUTED,
        "head_dim": 16,
        "num_experts": 4,
        "shared_expert_intermediate_size": 12,
    },
    "granitemoehybrid": {
        **_HYBRID,
        **_MAMBA,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 52,
    },
    "falcon_h1": {
        **_MAMBA,
        "mamba_d_ssm": 80,
        "mamba_rms_norm": True,
        "mlp_multipliers": [0.7, 0.4],
        "lm_head_multiplier": 0.6,
    },
    "nemotron_h": {
        **_ROUTED,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "num_hidden_layers": 4,
        "head_dim": 10,
        "mamba_num_heads": 4,
        "mamba_head_dim": 10,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 12,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 4},
}
OTHER_DECODERS: dict[str, dict[str, Any]] = {
    "cohere": {"logit_scale": 0.4},  # interleaved rotary, layer norm
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},  # learned positions, Conv1D
    "gpt_neox": {},  # partial rotary, no gate
    "gpt_oss": MIXTURES["gpt_oss"],  # attention sinks, a half-width table
    "mixtral": MIXTURES["mixtral"],
    "olmo2": {},  # a norm over all heads at once
    "lfm2": HYBRIDS["lfm2"],  # convolutional state
}


def tiny_config(family: str, **overrides: Any) -> Any:
    settings = (FAMILIES | MIXTURES | HYBRIDS | OTHER_DECODERS).get(family, {})
    return AutoConfig.for_model(family, **{**_BASE, **settings, **overrides})


def tiny_model(family: str = "llama", *, seed: int = 0, dtype: torch.dtype = torch.float32, **overrides: Any) -> Any:
    config = tiny_config(family, **overrides)
    torch.manual_seed(seed)
    return with_large_weights(AutoModelForCausalLM.from_config(config, dtype=dtype))


def with_large_weights(model: Any) -> Any:
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape)
            parameter.copy_(parameter + 0.3 * noise if parameter.ndim == 1 else noise * parameter.shape[-1] ** -0.5)
        model.get_output_embeddings().weight.mul_(2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    return model.train()


def enable_checkpointing(model: Model) -> None:
    """Under either name that transformers has had for it."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def lora_config(**overrides: Any) -> Any:
    """LoRA on every linear layer, with B not zero: a zero B gives A no gradient to compare."""
    from peft import LoraConfig

    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return LoraConfig(task_type="CAUSAL_LM", **{**defaults, **overrides})


_ATTENTION = ["q_proj", "q_b_proj", "v_proj", "o_proj"]
ADAPTATIONS: dict[str, Callable[..., Any]] = {
    "full": lambda: None,
    "attention LoRA": partial(lora_config, target_modules=_ATTENTION),
    "expert LoRA": partial(lora_config, target_modules=_ATTENTION, target_parameters=["gate_up_proj", "down_proj"]),
}
"""The ways to train a mixture of experts. Each gives a fresh PEFT config."""


def tiny_tokenizer() -> Any:
    """One token for each ASCII character, and a chat template."""
    from tokenizers import Tokenizer, decoders, models

    names = ["<pad>", "<end>", "<unk>", *map(chr, range(VOCAB - 3))]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    template = (
        "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", unk_token="<unk>", chat_template=template
    )


def random_examples(count: int = 12, *, seed: int = 0, prefix: int = 0) -> list[dict[str, list[int]]]:
    """Tokenised rows of uneven length, each an unlabelled prompt and a labelled answer, after a common prefix."""
    draw = random.Random(seed)
    shared = draw.choices(range(2, VOCAB), k=prefix)
    examples = []
    for _ in range(count):
        prompt, answer = (draw.choices(range(2, VOCAB), k=draw.randint(1, 12)) for _ in range(2))
        examples.append({"input_ids": shared + prompt + answer, "labels": [-100] * len(shared + prompt) + answer})
    return examples


def padded_batch(examples: list[dict[str, list[int]]], side: str = "right") -> dict[str, Tensor]:
    def pad(rows: list[list[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    return {
        "input_ids": pad([example["input_ids"] for example in examples], PAD),
        "attention_mask": pad([[1] * len(example["input_ids"]) for example in examples], 0),
        "labels": pad([example["labels"] for example in examples], -100),
    }
