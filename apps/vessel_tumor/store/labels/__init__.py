"""Labels with their records, history and verdicts."""
