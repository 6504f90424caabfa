# Each pair of ranks shares every attention, MLP and the vocabulary. Run it with an even --nproc.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    distributed:
      tensor_parallel: {degree: 2}
