"""Run a model that our decoder lacks on transformers' own classes."""
