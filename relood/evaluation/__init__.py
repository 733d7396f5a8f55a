"""Evaluation of models and detectors on benchmark suites, and storage of the results."""
