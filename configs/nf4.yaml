# QLoRA: the default plugins, on weights that bitsandbytes rounds to NF4 as they load.
plugins:
  peft:
    quantization:
      bitsandbytes: {quant_type: nf4, double_quant: true}
  training:
    fused_ops_and_kernels: {}
    attention:
      padding_free: {}
