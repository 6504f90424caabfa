"""bitsandbytes' NF4 and FP4 formats: their layer, and their loaders."""
