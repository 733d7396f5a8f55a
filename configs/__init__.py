"""Presets: training recipes, and sweeps under `sweeps/`."""
