"""Routing, grouped products and the experts that they make up, on tensors."""
