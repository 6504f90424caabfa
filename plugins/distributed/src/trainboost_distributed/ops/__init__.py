"""Collectives with gradients, and the loss over a vocabulary that is split among ranks."""
