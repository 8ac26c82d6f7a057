"""Volumes with geometry, file formats, sequence names and label meanings. No torch."""
