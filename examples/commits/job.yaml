# The job behind scripts/demo. Its examples are model-written, for this project.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/commits/train.jsonl
eval_data: examples/commits/held-out.jsonl
output: outputs/demo
overwrite: true
sample_prompt: Write a commit subject. The signup form rejected emails that contain a plus sign.

use_peft: true
lora_r: 16
lora_target_modules: all-linear
learning_rate: 1.0e-3
num_train_epochs: 3
per_device_train_batch_size: 4
logging_steps: 8
save_strategy: "no"
