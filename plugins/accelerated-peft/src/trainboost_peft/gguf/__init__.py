"""Between GGUF files and transformers' configs, tensors and tokenizers, in both directions."""
