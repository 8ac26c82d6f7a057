"""The commands. Each imports what it needs, so that help and `check` start without torch."""
