"""Stored results as tables, plots, console output and an HTML report."""
