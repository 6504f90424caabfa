"""Whether a job fits, and how to make it fit."""
