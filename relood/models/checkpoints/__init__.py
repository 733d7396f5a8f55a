"""Read checkpoints safely, and load their weights into encoders."""
