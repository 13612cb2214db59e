"""The benchmark for a GPU, on models that have real shapes and random weights."""
