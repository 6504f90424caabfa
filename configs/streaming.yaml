# LoRA on a model that doesn't fit: its weights stay on disk.
plugins:
  training:
    layer_streaming:
      memory_budget: 2GiB
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
