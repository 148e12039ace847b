"""What `verl-compat check`, `fix` and `run` are made of. None of it is a Python interface."""
