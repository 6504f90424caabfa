"""The GPTQ format: its layer, its settings, and its loader."""
