"""One LoRA step of Llama-3-8B's shape, as a dry run."""

from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from trainboost_devtools.dry_run import DryRun, dry_run
from trainboost_kit.testing.models import enable_checkpointing

GIB = 1 << 30


def llama_3_8b_step(
    accelerate: Callable[[Any], object] | None = None,
    *,
    checkpointing: bool = False,
    layers: int = 32,
    dropout: float = 0.0,
) -> DryRun:
    """Forward and backward on 1 x 4,096 labelled tokens: bf16 weights and autocast, rank 16 on all linear layers."""
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)).train()
    with dry_run() as run:
        run.adopt(model)
        if checkpointing:
            enable_checkpointing(model)
        if accelerate is not None:
            accelerate(model)
        tokens = torch.randint(config.vocab_size, (1, 4096))
        run.reset_peak()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
    return run
