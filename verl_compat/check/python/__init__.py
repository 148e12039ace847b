"""Reads a Python file once, for all releases together."""
