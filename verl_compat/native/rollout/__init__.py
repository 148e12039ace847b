"""The servers and agent loops: one module for each way in which weights reach them."""
