# The defaults, with each microbatch run alone.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {merge_microbatches: false}
