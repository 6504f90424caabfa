"""Runs several microbatches in one pass of the model, under a trainer that still sees them one by one."""
