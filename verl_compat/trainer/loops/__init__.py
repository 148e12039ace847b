"""One module for each of verl's training loops, with a `train(config, session)` that runs it with hooks."""
