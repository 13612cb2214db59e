"""Run a model over a whole dataset."""
