"""Adapters for outside systems. Each one imports alone."""
