"""One module for each command. Its `run` takes the flags and returns the exit status."""
