"""What changed between one patient's visits."""
