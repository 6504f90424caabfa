"""The `trainboost` command. Its flags are public; its Python modules are not."""
