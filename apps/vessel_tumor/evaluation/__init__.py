"""Metrics over cases, cross-validation and error maps."""
