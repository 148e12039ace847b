"""The device layer and the inference server that stand in for a GPU and for vLLM."""
