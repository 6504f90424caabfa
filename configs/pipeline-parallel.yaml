# The layers in two stages. Run it with an even --nproc.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    distributed:
      pipeline_parallel: {stages: 2}
