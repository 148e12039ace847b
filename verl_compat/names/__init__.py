"""Names that mean the same on every release: verl's own objects where they fit, ours where they do not."""
