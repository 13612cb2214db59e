"""Tensor parallelism, and the processes and process groups that it runs on."""
