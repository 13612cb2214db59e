"""Embedding, reranking and classifying: how a text is tokenized before the engine, and pooled and scored after."""
