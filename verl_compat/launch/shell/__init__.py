"""`verl-compat run train.sh`: the script runs as it is, and each verl job in it starts through `verl-compat run`."""
