"""Model versions, and what training keeps between runs."""
