"""Run a transformers model over a whole dataset: `InferenceServer` and `djl-llm map`."""
