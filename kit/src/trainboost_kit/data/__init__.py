"""Reads data files as people have them, for any command that takes one. It needs the extra `data`."""
