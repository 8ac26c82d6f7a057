"""Measuring a mask's shape."""
