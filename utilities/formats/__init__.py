"""Request formats. Each parses a body into an `Order` and renders what the engine makes of it."""
