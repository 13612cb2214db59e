"""Account for the KV cache's pages. Only their numbers live here: the back end holds the tensors."""
