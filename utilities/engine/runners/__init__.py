"""Runners compute a scheduled step: on our decoder, or on a transformers model."""
