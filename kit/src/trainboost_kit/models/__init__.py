"""A model's structure, its files, and the ways to open it."""
