# The default plugins, with the layers replayed as CUDA graphs where the host is the limit.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    cuda_graphs: {}
