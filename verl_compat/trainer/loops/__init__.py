"""One module for each of verl's training loops. Each runs its loop and reports to a session, which fires the hooks."""
