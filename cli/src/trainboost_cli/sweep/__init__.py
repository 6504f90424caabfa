"""`trainboost sweep`: the settings to try, the trials, and which of them go on."""
