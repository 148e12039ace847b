"""Saving and resuming: whole checkpoints, the output folder, and the place in the data."""
