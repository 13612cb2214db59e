"""Continuous batching: `Request`s go in and `Event`s come out, one `Engine.step` at a time."""
