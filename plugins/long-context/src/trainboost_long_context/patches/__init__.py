"""Which modules are recomputed and tiled, and when."""
