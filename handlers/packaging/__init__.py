"""Build model packages that run with no network, for `djl-llm package`."""
