"""The one decoder that every family runs on: its spec, its parameters, and how they are loaded and sharded."""
