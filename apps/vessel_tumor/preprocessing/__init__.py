"""Making a raw study look like prepared data: registration and brain extraction."""
