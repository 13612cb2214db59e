"""A request's way from a host to the engine: its limits, and the engine's requests that it becomes."""
