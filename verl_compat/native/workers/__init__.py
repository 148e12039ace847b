"""The training workers: one module for each generation, and the mends that both need."""
