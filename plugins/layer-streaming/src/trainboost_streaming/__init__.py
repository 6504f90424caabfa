"""Runs and LoRA-trains models larger than memory."""
