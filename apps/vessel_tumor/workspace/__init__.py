"""What is stored: cases, labels and their history, model versions."""
