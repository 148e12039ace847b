"""A project's own, older verl, with the inference servers of the installed one: `verl-compat run --keep`."""
