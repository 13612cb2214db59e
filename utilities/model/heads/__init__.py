"""The kinds of head that turn a trunk's hidden states into a model's outputs, one to a file."""
