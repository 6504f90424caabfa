# No work on padding or repeated prefixes, with stock kernels.
plugins:
  training:
    attention:
      padding_free: {}
