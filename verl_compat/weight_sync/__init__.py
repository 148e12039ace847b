"""How the trainer's weights reach the inference servers."""
