"""Run a transformers model over a whole dataset, for `InferenceServer` and `djl-llm map`."""
