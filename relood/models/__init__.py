"""The `Model` class, its encoders and heads, and loading a model by name or path."""
