"""Find a checkpoint on disk or on the Hub, and read its config and tensors."""
