# LoRA on a GPTQ checkpoint, with the default plugins.
plugins:
  peft:
    quantization:
      auto_gptq: {}
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
