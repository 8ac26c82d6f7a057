"""What is stored for a set of studies. Nothing here needs torch."""
