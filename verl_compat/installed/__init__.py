"""The verl that is here: which release it is, what it has, and the one way to change it."""
