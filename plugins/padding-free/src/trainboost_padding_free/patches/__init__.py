"""How a model comes to run on flat batches."""
