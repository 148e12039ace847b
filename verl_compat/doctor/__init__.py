"""Examines the installed verl: what imports, what is broken, and what fixes it."""
