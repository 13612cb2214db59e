"""Embedding and reranking: what the checkpoint asks for, the model that runs it, and the batching of requests."""
