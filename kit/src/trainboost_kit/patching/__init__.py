"""Gives a module a new forward, after checking that it computes what the old one does."""
