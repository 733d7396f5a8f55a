"""Commands that chain training, evaluation and reporting: the demo and sweeps."""
