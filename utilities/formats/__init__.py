"""Request formats. Each parses a body into an `ParsedRequest` and renders what the engine makes of it."""
