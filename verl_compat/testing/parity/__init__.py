"""Runs one job on several releases with the same samples, and compares what comes out; see docs/numbers.md."""
