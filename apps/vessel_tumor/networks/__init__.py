"""The two architectures. Each maps a batch of slices to one logit per region."""
