# Fused kernels alone.
plugins:
  training:
    fused_ops_and_kernels: {}
