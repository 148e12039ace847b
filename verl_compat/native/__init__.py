"""What differs in the installed verl, and the mends that `run`, `Workers` and `Rollout` share."""
