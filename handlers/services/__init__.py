"""The service classes, which load a checkpoint and answer requests, and the choice of one for a checkpoint."""
