"""Which of a model's outputs the caller reads, and so what plugins may skip. Skipped outputs are computed if read."""
