# What runs when no file is given. Every key is shown with its default.
plugins:
  training:
    fused_ops_and_kernels:
      fused_lora: true
      fast_loss: true
      fast_rms_layernorm: true
      fast_rope_embeddings: true
      fast_mlp: true
    attention:
      padding_free:
        share_prefixes: true
        share_under_dropout: true
