"""Finding the cases in the studies, and reading them."""
