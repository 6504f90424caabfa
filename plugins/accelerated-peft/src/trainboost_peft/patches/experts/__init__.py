"""Quantised experts, in either format."""
