# Each pair of ranks shares the experts out. Run it with an even --nproc.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    moe:
      megablocks: {ep_degree: 2}
