"""Preparing, augmenting, training, predicting and scoring. Arrays here run (channel, z, y, x)."""
