# The reference model and adapter, for the other methods.
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_dropout: 0.0
lora_target_modules: all-linear
