# The default plugins, with activations kept within what is free. A size, such as 8GB, works too.
plugins:
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
    long_context:
      activation_budget: auto
