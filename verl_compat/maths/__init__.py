"""`verl_compat.like`: one set of optimizer steps and logged values, on any release."""
