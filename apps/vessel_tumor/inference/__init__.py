"""Segmenting a case, its notices, and the draft cache."""
