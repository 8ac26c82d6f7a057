"""The logic of the Slicer module. It runs in Slicer's own Python, 3.9 or later, and imports no Qt."""
