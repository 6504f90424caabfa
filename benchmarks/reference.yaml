# The reference job, at the default precision. Give it --data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_dropout: 0.0
lora_target_modules: all-linear
per_device_train_batch_size: 4
max_length: 512
