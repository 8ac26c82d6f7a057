"""A training run: its plan, its data, its processes, and promotion."""
