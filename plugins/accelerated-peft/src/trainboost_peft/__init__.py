"""LoRA on GPTQ, NF4 and FP4 weights. Hosts reach it through the framework."""
