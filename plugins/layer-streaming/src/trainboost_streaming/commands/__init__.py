"""Commands that this package adds to `trainboost`."""
