"""Images from the processor's tensors to embeddings, on transformers' own vision towers and projectors."""
