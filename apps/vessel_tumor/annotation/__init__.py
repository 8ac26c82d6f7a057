"""Saving a label, what a viewer shows, and help with drawing."""
