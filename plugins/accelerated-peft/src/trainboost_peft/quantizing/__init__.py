"""Turns dense weights into GPTQ ones."""
