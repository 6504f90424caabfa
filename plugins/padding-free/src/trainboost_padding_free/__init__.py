"""No work on padding or repeated prefixes. The YAML sections are public; the Python modules are not."""
