"""From flags and YAML to arguments, data and a loaded model."""
