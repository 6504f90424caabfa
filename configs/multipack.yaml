# The defaults, with token-budget batches. This changes the batches, and so the run.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    dataloader:
      multipack: {}
