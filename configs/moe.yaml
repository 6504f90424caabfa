# What runs on a mixture of experts when no file is given.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    moe:
      megablocks:
        mlp_impl: grouped
