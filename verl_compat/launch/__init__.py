"""`verl-compat run`: starts an unmodified program on the installed verl."""
