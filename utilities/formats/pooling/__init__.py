"""The wire formats of the models that give one result for a whole text: a vector, a score or labels."""
