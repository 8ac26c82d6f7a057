"""The parts of `proof.py`. Each takes a `Trial` and gives its `figures`, and as `faults` what went wrong, in words."""
