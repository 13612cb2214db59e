"""Continuous batching: `Request`s in, `Event`s out, one `Engine.step` at a time."""
