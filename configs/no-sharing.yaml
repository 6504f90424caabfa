# The defaults, without prefix sharing.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {share_prefixes: false}
