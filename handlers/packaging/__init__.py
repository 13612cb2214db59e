"""Model packages that run under network isolation."""
