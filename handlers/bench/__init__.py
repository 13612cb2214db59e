"""Measure a model against transformers, or put load on a running endpoint, for `djl-llm bench`."""
