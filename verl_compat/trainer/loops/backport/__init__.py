"""SeparateRayPPOTrainer and the checkpoint-engine life cycle for verl 0.6.0 to 0.7.0, which have neither."""
