"""Random changes to training data, made on the training device."""
