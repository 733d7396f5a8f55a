"""Fit a detector to a support set, and calibrate its threshold."""
