"""Launch scripts and YAML: entry points, and the config keys that they set."""
