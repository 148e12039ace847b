"""`verl_compat.like`: the optimizer steps and logged values of one release, on any other."""
