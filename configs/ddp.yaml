# A copy of the model on each rank, with batches of equal weight so that none waits. Run it with --nproc.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    dataloader:
      multipack: {}
    distributed:
      ddp: {}
