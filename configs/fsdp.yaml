# Weights, gradients and optimizer state in shards. Run it with --nproc. On GPUs, add `param_dtype: bfloat16`.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    distributed:
      fsdp: {}
