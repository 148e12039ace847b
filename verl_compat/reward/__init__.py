"""How a response gets its score: one module for each generation of verl's reward code."""
