"""Turning clicks and scribbles into changes of a mask."""
