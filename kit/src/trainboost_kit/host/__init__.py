"""The process and its machine: memory, files and flags."""
